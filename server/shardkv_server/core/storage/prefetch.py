"""Having records brought into memory before the step that reads them.

The core reads the data file synchronously, so a step that meets many cold records would hold up all
others, and the leases too. Such a step first says what it *needs*, and is put off until that is in
memory. It is only a hint: the step reads what it reads, and a wrong one costs only time.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import TypeAlias

from shardkv_server.core.storage.store import Span

# Keys and spans. Each is in memory before the next is asked for, so a generator may read it to
# find out what else is needed. It changes nothing, and any exception only ends it.
Needs: TypeAlias = Iterable[Sequence[bytes] | Span]


class Purpose(Enum):
    BACKGROUND = auto()
    READ = auto()
    APPLY = auto()
    WRITE = auto()  # It waits for the applies before it, so that followers keep up.


class Prefetcher:
    """The driver's part. This one is for a disk that is never cold."""

    is_needed = False  # Whether some of the file is thought to be cold. If not, nobody need ask.
    # A step with fewer keys need not either: asking costs more than the few reads that it saves.
    keys_min = 1

    def start(self, needs: Needs, then: Callable[[], None], purpose: Purpose) -> bool:
        """Returns whether any is cold. If so `then` is called, as an event, once all is fetched."""
        return False


class Gate:
    """Before a job that takes one step after another."""

    def __init__(self, prefetcher: Prefetcher, wake: Callable[[], None] = lambda: None) -> None:
        self._prefetcher, self._wake = prefetcher, wake
        self.is_fetching = self._has_fetched = False

    def admits(self, needs: Needs) -> bool:
        """Whether to take the step now. One that has waited is not made to wait again."""
        if self._has_fetched:
            self._has_fetched = False
        elif not self.is_fetching and self._prefetcher.is_needed:
            self.is_fetching = self._prefetcher.start(needs, self._on_fetched, Purpose.BACKGROUND)
        return not self.is_fetching

    def _on_fetched(self) -> None:
        self.is_fetching, self._has_fetched = False, True
        self._wake()
