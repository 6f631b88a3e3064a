"""All that the core asks of the world: time, timers, randomness, the map, and a way to send.

asyncio's event loop is a `Loop` as it stands, so the real client pays for no adapter. The simulator
has its own of each, on virtual time and one seed.
"""

from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any, Protocol, TypeVar

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.requests import Reply, Request

T = TypeVar("T")


class Timer(Protocol):
    def cancel(self) -> None: ...


class Future(Protocol[T]):
    def __await__(self) -> Generator[Any, None, T]: ...

    def done(self) -> bool: ...

    def result(self) -> T: ...

    def set_result(self, result: T, /) -> None: ...

    def cancel(self) -> bool: ...

    def cancelled(self) -> bool: ...


class Loop(Protocol):
    def time(self) -> float: ...

    def call_soon(self, callback: Callable[[], object], /) -> Timer: ...

    def call_later(self, seconds: float, callback: Callable[[], object], /) -> Timer: ...

    def create_future(self) -> Future[Any]: ...

    def create_task(self, work: Coroutine[Any, Any, T], /) -> Future[T]: ...


class Randomness(Protocol):
    def randbytes(self, count: int, /) -> bytes: ...

    def choice(self, among: Sequence[T], /) -> T: ...


class MapSource(Protocol):
    """The map as it is known now, and the cluster's time for request ids."""

    map: ClusterMap

    def clock_ms(self) -> int: ...

    def set_clock(self, clock_ms: int) -> None: ...


class Sender(Protocol):
    """The way to one node."""

    def send(self, request: Request, respond: Callable[[Reply], None]) -> None:
        """Have `respond` called once, now or later. May change the request's id."""

    def withdraw(self, request: Request) -> bool:
        """Lose interest in a reply. True if the request is certain never to be sent."""


async def next_turn(loop: Loop) -> None:
    turn = loop.create_future()
    loop.call_soon(lambda: None if turn.done() else turn.set_result(None))
    await turn


async def sleep(loop: Loop, seconds: float) -> None:
    woken = loop.create_future()
    loop.call_later(seconds, lambda: None if woken.done() else woken.set_result(None))
    await woken


async def side_by_side(
    loop: Loop, work: Callable[[], Coroutine[Any, Any, None]], count: int
) -> None:
    """Run `count` of a coroutine. The first to fail stops the others, as cancelling does."""
    ended, running = loop.create_future(), count

    async def run() -> None:
        nonlocal running
        failure = None
        try:
            await work()
        except Exception as error:  # noqa: BLE001 - it is raised below.
            failure = error
        running -= 1
        if (failure or not running) and not ended.done():
            ended.set_result(failure)

    tasks = [loop.create_task(run()) for _ in range(count)]
    try:
        if failure := await ended:
            raise failure
    finally:
        for task in tasks:
            task.cancel()
