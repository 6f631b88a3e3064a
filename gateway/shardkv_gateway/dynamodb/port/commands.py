"""The way from the port to the controller, which is kept narrow however many callers want it.

Describing a table, or naming one that does not exist, asks the controller for the map's revision.
Callers who ask together share one question. Other commands go a few at a time, with pauses.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

import msgspec
from msgspec.structs import replace

from shardkv_net.commands import Call
from shardkv_proto.admin import GetRevision

TOKEN = ContextVar("TOKEN", default="")  # The name of the token that a call was signed with.
ADDRESS = ContextVar("ADDRESS", default="")  # That it came from.

COMMANDS_MAX = 2  # Under way.
COMMAND_EVERY_S = 0.02  # On average, of each kind.
BURST = 20

_GET_REVISION = msgspec.json.encode(GetRevision())


class _Pace:
    """A token bucket, for one waiter or a few at a time."""

    def __init__(self) -> None:
        self._due = 0.0

    async def turn(self) -> None:
        now = asyncio.get_running_loop().time()
        self._due = max(self._due, now - BURST * COMMAND_EVERY_S) + COMMAND_EVERY_S
        await asyncio.sleep(max(self._due - now, 0))


class Commands:
    def __init__(self, send: Callable[[Call], Awaitable[bytes]]) -> None:
        self._send = send
        self._places, self._pace = asyncio.Semaphore(COMMANDS_MAX), _Pace()
        self._asking, self._asking_pace = asyncio.Lock(), _Pace()
        self._unsent: asyncio.Task[bytes] | None = None

    async def send(self, call: Call) -> bytes:
        if call.json == _GET_REVISION:
            if self._unsent is None:
                self._unsent = asyncio.create_task(self._ask(call))
                self._unsent.add_done_callback(lambda task: task.cancelled() or task.exception())
            return await asyncio.shield(self._unsent)
        async with self._places:
            await self._pace.turn()
            return await self._send(replace(call, caller=TOKEN.get(), address=ADDRESS.get()))

    async def _ask(self, call: Call) -> bytes:
        async with self._asking:
            await self._asking_pace.turn()
            self._unsent = None  # Its answer may be too old for whoever comes from now on.
            return await self._send(call)
