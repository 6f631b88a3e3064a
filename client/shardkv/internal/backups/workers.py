"""Working on several pieces at once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias, TypeVar

PIECES_IN_FLIGHT_MAX = 8

OnProgress: TypeAlias = Callable[[int], None]  # Is told the number of rows so far.

T = TypeVar("T")
R = TypeVar("R")


async def each(work: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """The results in order. The first failure stops the rest, and is raised."""
    waiting = iter(enumerate(items))
    results: dict[int, R] = {}

    async def worker() -> None:
        for number, item in waiting:
            results[number] = await work(item)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(PIECES_IN_FLIGHT_MAX):
                workers.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[number] for number in range(len(items))]
