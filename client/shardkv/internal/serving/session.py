"""The server's end of a session."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec import Raw, ValidationError
from msgspec.msgpack import Decoder

from shardkv.internal.link import Respond
from shardkv.internal.serving.port import CALLER_SILENCE_BEATS_MAX
from shardkv.internal.wire import Wire, frame
from shardkv_proto.limits import BATCH_BYTES_MAX, REQUEST_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.requests import Gets, Greeting, Pull, Query, Reply, Request, Scan

# While this much is unanswered or unsent a session is not read, which slows its client. One that
# holds nothing is always read, so clients that take no replies cannot shut the others out.
SESSION_BYTES_MAX = 24 << 20
SERVER_BYTES_MAX = 64 << 20

_READS = (Gets, Scan, Query, Pull)
_REQUEST_OVERHEAD_BYTES = 16 << 10
_PROBLEM_CHARACTERS_MAX = 500

_decode_request = Decoder(Request).decode
_decode_id = Decoder(tuple[Raw, Raw, Raw, int]).decode


class Budget:
    """What all the sessions of one server hold."""

    held_bytes = 0


class Session:
    def __init__(
        self, wire: Wire, handle: Callable[[Request, Respond], None], budget: Budget
    ) -> None:
        self._wire = wire
        self._handle = handle
        self._budget = budget
        self._open_requests = 0
        self._held_bytes = 0
        self._unsent_bytes = 0
        self._is_paused = False
        self._refusal: Reply | None = None
        wire.on_drained = self._drained

    async def run(self, node: str) -> None:
        """Greet, then answer until the wire breaks."""
        self._wire.send(frame(Greeting(node)))
        try:
            await self._wire.carry(self._accept, REQUEST_BYTES_MAX, CALLER_SILENCE_BEATS_MAX)
        finally:
            self._budget.held_bytes -= self._held_bytes
            self._budget = Budget()  # Replies that are still to come go nowhere.

    def finish(self, refusal: Reply) -> None:
        """Refuse further requests, and hang up once those already taken have been answered."""
        self._refusal = refusal
        if not self._open_requests:
            self._wire.close()

    def _accept(self, message: memoryview) -> None:
        try:
            request = _decode_request(message)
        except ValidationError as error:
            problem = f"the request is malformed: {error}"[:_PROBLEM_CHARACTERS_MAX]
            self._open(_decode_id(message)[3], 0)(Reply(Status.INVALID, problem))
            return
        # A read is small, but its reply may be a full batch.
        is_read = type(request.body) in _READS
        reserved = len(message) + (BATCH_BYTES_MAX if is_read else _REQUEST_OVERHEAD_BYTES)
        respond = self._open(request.id, reserved)
        if self._refusal:
            respond(self._refusal)
        else:
            self._handle(request, respond)

    def _open(self, request_id: int, reserved_bytes: int) -> Respond:
        self._open_requests += 1
        self._hold(reserved_bytes)
        return partial(self._respond, request_id, reserved_bytes)

    def _respond(self, request_id: int, reserved_bytes: int, reply: Reply) -> None:
        self._wire.send(framed := frame((request_id, reply)))
        unsent_bytes = len(framed) if self._wire.is_full else 0
        self._unsent_bytes += unsent_bytes
        self._hold(unsent_bytes - reserved_bytes)
        self._open_requests -= 1
        if self._refusal:
            self.finish(self._refusal)

    def _drained(self) -> None:
        sent_bytes, self._unsent_bytes = self._unsent_bytes, 0
        self._hold(-sent_bytes)

    def _hold(self, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        self._budget.held_bytes += size_bytes
        if self._is_paused != self._holds_too_much():
            self._is_paused = not self._is_paused
            if self._is_paused:
                self._wire.pause()
            else:  # Later, since a reply is given in the midst of its sender's work.
                asyncio.get_running_loop().call_soon(self._resume)

    def _holds_too_much(self) -> bool:
        return self._held_bytes >= SESSION_BYTES_MAX or (
            self._held_bytes > 0 and self._budget.held_bytes >= SERVER_BYTES_MAX
        )

    def _resume(self) -> None:
        if not self._is_paused:
            self._wire.resume()
