"""Putting on the audit trail what the controller would not see: range deletions, repairs, refusals.

A client drives a range deletion, step by step. So the server that it reaches holds a step back
until the controller has stored the deletion's entry, and no client can leave that out.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from shardkv_net import commands
from shardkv_net.commands import Call
from shardkv_net.credentials import Credentials
from shardkv_net.feed import MapFeed
from shardkv_net.link import Respond
from shardkv_proto.admin import AnyCommand, RecordEvent
from shardkv_proto.auditing import deletion_event, event_of, repair_event
from shardkv_proto.cluster.audit import Caller, Event
from shardkv_proto.encoding.ranges import Erase
from shardkv_proto.errors import Denied, Error, InvalidRequest, Unavailable
from shardkv_proto.operations import Kind, Status
from shardkv_proto.protocol import Service
from shardkv_proto.records import Token
from shardkv_proto.requests import CheckIndex, Flush, Reply, Request, Writes

CALLS_MAX = 8  # To the controller, under way.
ANSWER_WITHIN_S = 2.0
REMEMBERED_S = 10.0  # For so long after it was recorded, a deletion's steps go on without asking.
_REMEMBERED_MAX = 1_000
_RETRY_PAUSE_S = 0.2

_ERASE = int(Kind.ERASE)

Handle: TypeAlias = Callable[[Request, Respond], None]


def _is_audited(request: Request) -> bool:
    """A node refuses a step of a range deletion that comes with other writes."""
    body = request.body
    if type(body) is Writes:
        return len(body.writes) == 1 and body.writes[0].kind == _ERASE
    return (type(body) is CheckIndex and body.repair) or (
        type(body) is Flush and bool(body.doubted)
    )


class Recorder:
    def __init__(self, feed: MapFeed, credentials: Credentials) -> None:
        self._feed = feed
        self._credentials = credentials
        self._places = asyncio.Semaphore(CALLS_MAX)
        self._tasks: set[asyncio.Task[None]] = set()
        self._recorded_at: dict[str, float] = {}  # By id, oldest first.

    def record_first(
        self, caller: Caller, handle: Handle, request: Request, respond: Respond
    ) -> None:
        """Handle a request that is allowed, once the trail has it if it is audited."""
        if _is_audited(request):
            self._start(self._record(caller, handle, request, respond))
        else:
            handle(request, respond)

    def deny_request(self, caller: Caller, request: Request, respond: Respond, why: str) -> None:
        async def deny() -> None:
            with suppress(Error):
                await self.deny(self._event_of(request, caller))
            respond(Reply(Status.DENIED, why))

        if _is_audited(request):
            self._start(deny())
        else:
            respond(Reply(Status.DENIED, why))

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _record(
        self, caller: Caller, handle: Handle, request: Request, respond: Respond
    ) -> None:
        try:
            await self.begin(self._event_of(request, caller))
        except InvalidRequest as error:
            respond(Reply(Status.INVALID, str(error)))
        except Unavailable as error:
            respond(Reply(Status.RETRY, str(error)))
        else:
            handle(request, respond)

    def _event_of(self, request: Request, caller: Caller) -> Event:
        cluster_map = self._feed.map
        if not (layout := cluster_map.layout(request.layout)):
            raise Unavailable("this server does not know the table yet")
        body, table = request.body, layout.table
        if isinstance(body, CheckIndex | Flush):
            index = next((each.name for each in table.indexes if each.id == body.index), "")
            return repair_event(replace(caller, id=body.id), table.name, index)
        assert isinstance(body, Writes)
        (write,) = body.writes
        step = Erase.decode(write.position, write.body)
        return deletion_event(replace(caller, id=step.id), table.name, bool(step.where))

    async def begin(self, event: Event) -> None:
        """Return once the trail has it. Raises `Unavailable`, and then it must not be done."""
        recorded_at = self._recorded_at.get(event.id)
        if recorded_at is not None and time.monotonic() < recorded_at + REMEMBERED_S:
            return
        await self._send(RecordEvent(event))
        self._recorded_at.pop(event.id, None)
        self._recorded_at[event.id] = time.monotonic()
        if len(self._recorded_at) > _REMEMBERED_MAX:
            del self._recorded_at[next(iter(self._recorded_at))]

    async def begin_within(self, event: Event, seconds: float) -> None:
        """For a caller that does not try again by itself, and should outlast an election."""
        deadline = time.monotonic() + seconds
        while time.monotonic() + ANSWER_WITHIN_S < deadline:
            with suppress(Unavailable):
                await self.begin(event)
                return
            await asyncio.sleep(_RETRY_PAUSE_S)
        await self.begin(event)

    async def end(self, event: Event) -> None:
        """What was done stays done, even if its entry cannot be told."""
        with suppress(Unavailable):
            await self._send(RecordEvent(event))

    async def deny(self, event: Event) -> None:
        """Left out when the way is busy, so that refusals never hold up what is allowed."""
        if not self._places.locked():
            await self.end(replace(event, outcome="denied"))

    @asynccontextmanager
    async def noting_denial(self, call: Call, token: Token | None) -> AsyncIterator[None]:
        """Around all that judges a client's command, here or at a router."""
        try:
            yield
        except Denied:
            with suppress(InvalidRequest):
                if token and (command := commands.decode(call, AnyCommand)).is_audited:
                    caller = replace(call.sender, token=token.name)
                    await self.deny(event_of(command, caller, self._feed.map))
            raise

    async def _send(self, command: RecordEvent) -> None:
        """To a peer port, which is how no client can write an entry of its own."""
        cluster, controller = self._feed.map.cluster, self._feed.map.controller
        try:
            if not (cluster and controller):
                raise Unavailable("no controller has been elected yet")
            call = Call(msgspec.json.encode(command), cluster.id)
            async with asyncio.timeout(ANSWER_WITHIN_S), self._places:
                await commands.send(
                    [controller.peer_address],
                    self._credentials,
                    Service.CONTROLLER,
                    call,
                    "the controller",
                )
        except (Error, TimeoutError) as error:
            reason = str(error) or "the controller does not answer"
            raise Unavailable(f"the audit trail must record this first: {reason}") from None
