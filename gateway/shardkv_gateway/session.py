"""The server's end of a session."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec import Raw, Struct, ValidationError
from msgspec.msgpack import Decoder

from shardkv_gateway.accepted import AcceptedWire
from shardkv_gateway.budget import HELD_BYTES_MAX, OVERLOADED
from shardkv_gateway.listener import CALLER_SILENCE_BEATS_MAX
from shardkv_net.link import Respond
from shardkv_net.wire import frame
from shardkv_proto.limits import REQUEST_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.requests import Body, Changes, Gets, Greeting, Now, Query, Reply, Request, Scan

# Past either a session is not read, which slows its client. A read is small, but its reply may be a
# full batch.
SESSION_BYTES_MAX = 12 << 20  # Unanswered or unsent.
SESSION_READS_MAX = 12

_READS = (Gets, Scan, Query, Now, Changes)
_REQUEST_OVERHEAD_BYTES = 2 << 10
_SMALL_REPLY_BYTES = 1 << 10  # Hardly more than its refusal would be.
_FILTER_GROWTH = 72  # One byte of a filter may decode to an empty mapping.
_INTERVAL_BYTES = 160
_PROBLEM_CHARACTERS_MAX = 500

_NO_ROOM = Reply(Status.RETRY, OVERLOADED)
_NO_ROOM_TO_TELL = Reply(Status.IN_DOUBT, OVERLOADED)  # A retry gets the same outcome.

_decode_request = Decoder(Request).decode


class _Envelope(Struct, array_like=True):
    """Of a request that cannot be read in full."""

    node: Raw
    layout: Raw
    body: Raw
    id: int


_decode_envelope = Decoder(_Envelope).decode


class Session:
    """A request or a reply for which the account has no room gives way to a short refusal."""

    def __init__(self, wire: AcceptedWire, handle: Callable[[Request, Respond], None]) -> None:
        self._wire = wire
        self._account = wire.account
        self._handle = handle
        self._frames = 0
        self._open_bytes = 0
        self._open_reads = 0
        self._is_paused = False
        self._refusal: Reply | None = None
        wire.on_drained, wire.on_dropped = self._pace, self._dropped

    async def run(self, node: str) -> None:
        """Greet, then answer until the wire breaks."""
        self._wire.send(frame(Greeting(node)))
        await self._wire.carry(self._accept, REQUEST_BYTES_MAX, CALLER_SILENCE_BEATS_MAX)

    def finish(self, refusal: Reply) -> None:
        """Refuse further requests, and hang up once those already taken have been answered."""
        self._refusal = refusal
        if not self._open_bytes:
            self._wire.close()

    def _accept(self, message: memoryview) -> None:
        self._frames += 1
        try:
            request = _decode_request(message)
        except ValidationError as error:
            problem = f"the request is malformed: {error}"[:_PROBLEM_CHARACTERS_MAX]
            self._refuse(_decode_envelope(message).id, Reply(Status.INVALID, problem))
            return
        is_read, size_bytes = type(request.body) in _READS, len(message) + _REQUEST_OVERHEAD_BYTES
        if is_read and type(request.body) is not Gets:
            size_bytes = min(size_bytes + _decoded_bytes(request.body), HELD_BYTES_MAX // 3)
        if self._refusal or not self._account.take(size_bytes):
            self._refuse(request.id, self._refusal or _NO_ROOM)
            return
        self._open_bytes += size_bytes
        # A feed may wait for seconds, and must not keep its client's other calls waiting too.
        is_counted = is_read and not (type(request.body) is Changes and request.body.wait_ms)
        self._open_reads += is_counted
        self._handle(request, partial(self._respond, request.id, size_bytes, is_read, is_counted))
        if self._open_reads >= SESSION_READS_MAX or self._account.held_bytes >= SESSION_BYTES_MAX:
            self._pace()

    def _dropped(self) -> None:
        """Its id comes last and is never read, so it is named by its place in the session."""
        self._frames += 1
        self._refuse(-self._frames, _NO_ROOM)

    def _refuse(self, request_id: int, refusal: Reply) -> None:
        self._wire.send(frame((request_id, refusal)))
        self._pace()

    def _respond(
        self, request_id: int, size_bytes: int, is_read: bool, is_counted: bool, reply: Reply
    ) -> None:
        self._account.release(size_bytes)
        self._open_bytes -= size_bytes
        self._open_reads -= is_counted
        framed = frame((request_id, reply))
        if len(framed) > _SMALL_REPLY_BYTES and not self._account.has_room(len(framed)):
            framed = frame((request_id, _NO_ROOM if is_read else _NO_ROOM_TO_TELL))
        self._wire.send(framed)
        if self._is_paused or self._wire.is_full:
            self._pace()
        if self._refusal:
            self.finish(self._refusal)

    def _pace(self) -> None:
        held_bytes = self._open_bytes + (self._wire.unsent_bytes if self._wire.is_full else 0)
        holds_too_much = held_bytes >= SESSION_BYTES_MAX or self._open_reads >= SESSION_READS_MAX
        if self._is_paused != holds_too_much:
            self._is_paused = holds_too_much
            if holds_too_much:
                self._wire.pause()
            else:  # Later, since a reply is given in the midst of its sender's work.
                asyncio.get_running_loop().call_soon(self._resume)

    def _resume(self) -> None:
        if not self._is_paused:
            self._wire.resume()


def _decoded_bytes(body: Body) -> int:
    """What a read may grow to while it waits for its turn."""
    if isinstance(body, Query):
        return _INTERVAL_BYTES * len(body.intervals) + _decoded_bytes(body.scan)
    if isinstance(body, Now | Changes):
        return _INTERVAL_BYTES * len(body.intervals)
    return _FILTER_GROWTH * (len(body.where) + len(body.fields)) if isinstance(body, Scan) else 0
