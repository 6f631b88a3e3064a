"""Who gets in. A gate stands before every connection to a port, whichever service it is for."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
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

_NO_TIME = "the token has an expiry, and this server does not know the time yet"
_REVOKED = "the token has been revoked"
_RECKON_AGAIN_MS = 60_000  # Cluster time slews against the loop's clock.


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
        self.feed = feed
        self._tokens = tokens

    async def admit(self, action: str, metadata: Mapping[str, object]) -> Token | Refusal | None:
        """The caller's token, or None if it needs none, or else why it is not let in."""
        theirs = str(metadata.get(protocol.HEADER, protocol.OURS))
        if problem := protocol.mismatch(theirs, protocol.OURS):
            return Refusal("release", problem)
        if not self._tokens or action in access.PUBLIC_CALLS:
            return None
        if not (digest := _digest(metadata)):
            return Refusal("token", "this cluster needs a token: set SHARDKV_TOKEN")
        token = self._find(digest) or await self._await(digest)
        if token is None and not (self.feed.live and self.feed.map.tokens):
            return Refusal(
                "stale",
                "this server does not know the token, but may not have heard of new ones yet",
            )
        if token is None:
            return Refusal("token", "the token is not one of this cluster's")
        if reason := why_ended(self.feed, token):
            return Refusal("token", reason)
        if token.expires_ms and not self.feed.time_ms():
            return Refusal("stale", _NO_TIME)
        problem = objection(token, action)
        return Refusal("role", problem) if problem else token

    def _find(self, digest: str) -> Token | None:
        token = self.feed.map.tokens.get(access.id_of(digest))
        return token if token and hmac.compare_digest(token.digest, digest) else None

    async def _await(self, digest: str) -> Token | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(UNKNOWN_TOKEN_WAIT_S):
                while not self._find(digest):
                    await self.feed.changed()
        return self._find(digest)


def why_ended(feed: MapFeed, token: Token) -> str:
    """Empty while the token is in force."""
    now = feed.map.tokens.get(token.id)
    if now is None or now.revoked_at:
        return _REVOKED
    if token.expires_ms and token.has_expired(feed.time_ms()):
        return f"token {token.name!r} expired at {token.expiry_text}: ask an admin for a new one"
    return ""


class Watch:
    """Calls `end` with the reason, once and never at once, when a token is revoked or expires."""

    def __init__(self, feed: MapFeed, token: Token, end: Callable[[str], object]) -> None:
        self._feed, self._token, self._end = feed, token, end
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_soon(self._look)
        feed.listeners.append(self._look)  # A step of the clock is a change to the map too.

    def cancel(self) -> None:
        self._timer.cancel()
        with suppress(ValueError):
            self._feed.listeners.remove(self._look)

    def _look(self, *changes: object) -> None:
        if reason := why_ended(self._feed, self._token):
            self.cancel()
            self._end(reason)
        elif self._token.expires_ms:
            left_ms = min(self._token.expires_ms - self._feed.time_ms(), _RECKON_AGAIN_MS)
            self._timer.cancel()
            self._timer = self._loop.call_later(left_ms / 1000, self._look)


@asynccontextmanager
async def while_in_force(
    feed: MapFeed, token: Token | None, error: type[Denied] = Denied
) -> AsyncIterator[None]:
    """For a stream, which may last far longer than its token."""
    if token is None:
        yield
        return
    reasons: list[str] = []

    def end(reason: str) -> None:
        reasons.append(reason)
        scope.reschedule(0)

    watch = Watch(feed, token, end)
    try:
        async with asyncio.timeout(None) as scope:
            yield
    except TimeoutError:
        if not reasons:
            raise
        raise error(reasons[0]) from None
    finally:
        watch.cancel()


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
    if token and (problem := objection(token, _command_action(call, token))):
        raise Denied(problem)
    return in_name_of(token, call)


def in_name_of(token: Token | None, call: commands.Call) -> commands.Call:
    return replace(call, caller=token.name if token else "", token=token)


def _command_action(call: commands.Call, token: Token) -> str:
    """Decoded just as a router will decode it, so that the two cannot read it differently."""
    try:
        decoded = commands.decode(call, admin.AnyCommand)
    except InvalidRequest:
        return ""
    match decoded:
        case admin.SetPolicy(policy=None):
            return "GetPolicy"
        case admin.CreateTable(origin=None) | admin.CreateIndex() if token.tables:
            return "CreateOwn"
    return type(decoded).__name__


def _digest(metadata: Mapping[str, object]) -> str:
    scheme, _, secret = str(metadata.get("authorization", "")).partition(" ")
    return access.digest_of(secret) if secret and scheme.lower() == "bearer" else ""
