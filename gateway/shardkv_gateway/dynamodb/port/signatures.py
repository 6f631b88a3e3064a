"""Signature Version 4, with which AWS's SDKs prove that they hold a token's secret.

A signature covers the time, some headers and the body, under a key that is derived from the secret
for one day, region and service. Any region is taken.
"""

import asyncio
import hmac
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote

from aiohttp import web

from shardkv_gateway.dynamodb.errors import ApiError
from shardkv_gateway.tokens import UNKNOWN_TOKEN_WAIT_S, why_ended
from shardkv_net.feed import MapFeed
from shardkv_proto import access
from shardkv_proto.records import Token

SKEW_MINUTES_MAX = 15

_ALGORITHM = "AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(
    rf"{_ALGORITHM} +Credential=(\w{{1,128}})/([0-9]{{8}}/[\w-]{{0,64}}/[\w-]{{1,64}}/aws4_request)"
    r", *SignedHeaders=([a-z0-9_.;-]+), *Signature=([0-9a-f]{64})",
    re.ASCII,
)
_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
# Without these, whoever saw one request could send it to another place, later, or as another call.
_ALWAYS_SIGNED = ("host", "x-amz-date", "x-amz-target")
_MISMATCH = (
    "The request signature we calculated does not match the signature you provided. "
    "Check your AWS Secret Access Key and signing method."
)


class Claim(NamedTuple):
    """Who a request says that it is from. Only its body can bear that out."""

    token: Token
    time: str
    scope: str
    headers: list[str]
    signature: str


class Signatures:
    def __init__(self, feed: MapFeed, aws_key: bytes) -> None:
        self._feed, self._aws_key = feed, aws_key
        self._key_for = lru_cache(maxsize=1024)(self._derive_key)

    async def claim(self, request: web.BaseRequest) -> Claim:
        """All that can be checked before the body is read."""
        if (authorization := request.headers.get("Authorization")) is None:
            raise ApiError(
                "MissingAuthenticationTokenException", "Request is missing Authentication Token"
            )
        if not (match := _AUTHORIZATION.fullmatch(authorization)):
            raise _incomplete(
                f"Authorization header requires {_ALGORITHM}, with the 'Credential', "
                "'SignedHeaders' and 'Signature' parameters."
            )
        access_key, scope, signed, signature = match.groups()
        names = signed.split(";")
        for name in _ALWAYS_SIGNED:
            if name not in names or name not in request.headers:
                raise _incomplete(f"'{name}' must be a 'SignedHeader' in the AWS Authorization.")
        if len(set(names)) < len(names):
            raise _incomplete("A 'SignedHeader' is named twice in the AWS Authorization.")
        _check_time(signed_at := request.headers["X-Amz-Date"])
        if scope[:8] != signed_at[:8]:
            raise _invalid("Date in Credential scope does not match YYYYMMDD from 'X-Amz-Date'.")
        if not scope.endswith("/dynamodb/aws4_request"):
            raise _invalid("Credential should be scoped to correct service: 'dynamodb'.")
        token = self._find(access_key) or await self._await(access_key)
        return Claim(token, signed_at, scope, names, signature)

    def verify(self, claim: Claim, request: web.BaseRequest, body: bytes) -> Token:
        """The token must still be in force, since a body can be long in coming."""
        canonical = _canonical(request, claim.headers, body).encode(errors="surrogateescape")
        text = f"{_ALGORITHM}\n{claim.time}\n{claim.scope}\n{sha256(canonical).hexdigest()}"
        expected = hmac.digest(
            self._key_for(claim.token.digest, claim.scope), text.encode(), sha256
        )
        if not hmac.compare_digest(expected.hex(), claim.signature):
            raise _invalid(_MISMATCH)
        if reason := why_ended(self._feed, claim.token):
            raise _unrecognized(reason)
        return claim.token

    def _derive_key(self, digest: str, scope: str) -> bytes:
        key = f"AWS4{access.aws_secret_of(digest, self._aws_key)}".encode()
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), sha256)
        return key

    def _find(self, access_key: str) -> Token | None:
        token = self._feed.map.tokens.get(access_key[len(access.ACCESS_KEY_PREFIX) :].lower())
        return token if token and access.access_key_of(token.digest) == access_key else None

    async def _await(self, access_key: str) -> Token:
        if access_key.startswith(access.ACCESS_KEY_PREFIX):
            with suppress(TimeoutError):
                async with asyncio.timeout(UNKNOWN_TOKEN_WAIT_S):
                    while not (token := self._find(access_key)):
                        await self._feed.changed()
                    return token
            if not self._feed.live:
                problem = "the access key is unknown here, and this server's list may be old"
                raise ApiError("ServiceUnavailable", problem, 503)
        raise _unrecognized("`shardkv token create NAME --role ROLE --aws` makes an access key")


def _canonical(request: web.BaseRequest, names: list[str], body: bytes) -> str:
    path, _, query = request.raw_path.partition("?")
    pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
    values = (request.headers.getall(name, ()) for name in names)
    return "\n".join(
        [
            request.method,
            path if path == "/" else quote(path, errors="surrogateescape"),
            "&".join(map("=".join, pairs)),
            *[f"{n}:{' '.join(','.join(v).split())}" for n, v in zip(names, values, strict=True)],
            "",
            ";".join(names),
            sha256(body).hexdigest(),
        ]
    )


def _check_time(signed_at: str) -> None:
    """SDKs know these words, and correct their clocks by the answer's date."""
    now, allowed = time.time(), 60 * SKEW_MINUTES_MAX
    if abs(skew := _seconds_of(signed_at) - now) <= allowed:
        return
    state, than, sign = ("expired", "now earlier", "-")
    if skew > 0:
        state, than, sign = ("not yet current", "still later", "+")
    limit = _spell(now + (allowed if skew > 0 else -allowed))
    raise _invalid(
        f"Signature {state}: {signed_at} is {than} than {limit} "
        f"({_spell(now)} {sign} {SKEW_MINUTES_MAX} min.)"
    )


@lru_cache(maxsize=64)
def _seconds_of(signed_at: str) -> float:
    with suppress(ValueError):
        if re.fullmatch("[0-9]{8}T[0-9]{6}Z", signed_at):
            return datetime.fromisoformat(signed_at).timestamp()
    raise _incomplete("Date must be in ISO-8601 'basic format', as 20240131T235959Z.")


def _spell(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(_TIME_FORMAT)


def _incomplete(message: str) -> ApiError:
    return ApiError("IncompleteSignatureException", message)


def _invalid(message: str) -> ApiError:
    return ApiError("InvalidSignatureException", message)


def _unrecognized(detail: str) -> ApiError:
    message = f"The security token included in the request is invalid: {detail}"
    return ApiError("UnrecognizedClientException", message)
