"""What every part of the growth benchmark is given, and what it gives back."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TypeAlias

from msgspec import Struct


@dataclass(frozen=True, slots=True)
class Scale:
    share: float  # Of the full numbers of rows and partitions.
    seconds: float
    rounds: int
    before: str = ""  # The Python of a checkout to compare with.

    def of(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.share))


class Finding(Struct, frozen=True):
    what: str
    value: float
    unit: str
    limit: float | None = None  # The most that meets the target,
    least: float | None = None  # and the least.


Findings: TypeAlias = AsyncIterator[Finding]
