"""Answering the callers who share a request, without waiting long for the slowest of them."""

from collections.abc import Callable

from shardkv_server.core.runtime import Runtime, ticks

PATIENCE_TICKS_MIN = ticks(0.05)


class Stragglers:
    """Requests that could be answered in part. The rest of each gets as long again as that part
    took, so that a node on which everything is slow still answers them whole.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._due: dict[Callable[[], None], int] = {}  # The tick, by what answers the request.

    def wait(self, answer: Callable[[], None], arrived_tick: int) -> None:
        """Call `answer` before long, unless it is forgotten. Only the first wait counts."""
        now = self._runtime.ticks
        self._due.setdefault(answer, now + max(PATIENCE_TICKS_MIN, now - arrived_tick))

    def forget(self, answer: Callable[[], None]) -> None:
        self._due.pop(answer, None)

    def tick(self) -> None:
        for answer in [each for each, due in self._due.items() if due <= self._runtime.ticks]:
            del self._due[answer]
            answer()
