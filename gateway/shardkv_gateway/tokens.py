"""Who gets in. A gate stands before every connection to a port, whichever service it is for."""

import asyncio
import hmac
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec.structs import replace

from shardkv_net import commands
from shardkv_net.feed import MapFeed
from shardkv_proto import access, admin, protocol
from shardkv_proto.errors import Denied, InvalidRequest
from shardkv_proto.operations import Kind
from shardkv_proto.records import Token
from shardkv_proto.requests import Commits, Flush, Request, Writes

# A token that was made a moment ago may be in a map that is still on its way here.
UNKNOWN_TOKEN_WAIT_S = 0.5

REVOKED = "the token has been revoked"


class Refusal(NamedTuple):
    """Each API has its own code for a cause. Only a `stale` server may soon say otherwise."""

    cause: Literal["release", "token", "role", "stale"]
    reason: str


class Gate:
    """Checks the caller's protocol, and its token if `tokens` is set.

    A peer port needs no tokens: there, TLS has already turned away all but members.
    """

    def __init__(self, feed: MapFeed, *, tokens: bool = False, members: bool = False) -> None:
        self.members = members
        self._feed = feed
        self._tokens = tokens

    def token_in(self, metadata: Mapping[str, object]) -> Token | None:
        return self._find(_digest(metadata)) if self._tokens else None

    def is_revoked(self, token: Token | None) -> bool:
        if token is None:
            return False
        now = self._feed.map.tokens.get(token.id)
        return now is None or bool(now.revoked_at)

    async def judge(self, action: str, metadata: Mapping[str, object]) -> Refusal | None:
        """Why a caller is not let in, if it is not."""
        theirs = str(metadata.get(protocol.HEADER, protocol.OURS))
        if problem := protocol.mismatch(theirs, protocol.OURS):
            return Refusal("release", problem)
        if not self._tokens or action in access.PUBLIC_CALLS:
            return None
        if not (digest := _digest(metadata)):
            return Refusal("token", "this cluster needs a token: set SHARDKV_TOKEN")
        token = self._find(digest) or await self._await(digest)
        if token is None and not (self._feed.live and self._feed.map.tokens):
            return Refusal(
                "stale",
                "this server does not know the token, but may not have heard of new ones yet",
            )
        if token is None:
            return Refusal("token", "the token is not one of this cluster's")
        if token.revoked_at:
            return Refusal("token", REVOKED)
        problem = objection(token, action)
        return Refusal("role", problem) if problem else None

    def _find(self, digest: str) -> Token | None:
        token = self._feed.map.tokens.get(access.id_of(digest))
        return token if token and hmac.compare_digest(token.digest, digest) else None

    async def _await(self, digest: str) -> Token | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(UNKNOWN_TOKEN_WAIT_S):
                while not self._find(digest):
                    await self._feed.changed()
        return self._find(digest)


def objection(token: Token, action: str) -> str:
    """Why a token's holder may not do something. Empty if it may."""
    if access.allows(token.role, action):
        return ""
    needed = access.needed_for(action)
    return f"this needs the {needed} role, and token {token.name!r} has the {token.role} role"


def request_action(request: Request) -> str:
    match request.body:
        case Writes(writes=writes) if Kind.LOAD in {write.kind for write in writes}:
            return "load"
        case Flush(doubted=doubted) if doubted:
            return "repair"
        case Commits(read_only=True):
            return "validations"
    return request.kind


def authorize(call: commands.Call, token: Token | None) -> commands.Call:
    """A client's call, in the name of its token, whatever name it claimed. Raises `Denied`."""
    if token and (problem := objection(token, _command_action(call))):
        raise Denied(problem)
    return replace(call, caller=token.name if token else "")


def _command_action(call: commands.Call) -> str:
    """Decoded just as a router will decode it, so that the two cannot read it differently."""
    try:
        decoded = commands.decode(call, admin.AnyCommand)
    except InvalidRequest:
        return ""
    return "GetPolicy" if decoded == admin.SetPolicy(None) else type(decoded).__name__


def _digest(metadata: Mapping[str, object]) -> str:
    scheme, _, secret = str(metadata.get("authorization", "")).partition(" ")
    return access.digest_of(secret) if secret and scheme.lower() == "bearer" else ""
