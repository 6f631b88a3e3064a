"""What every part of the growth benchmark is given, and what it gives back."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TypeAlias

from msgspec import Struct

from benchmarks.report import number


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


def cells(finding: Finding) -> list[str]:
    limit = ""
    if finding.limit is not None and finding.least is not None:
        is_met = finding.least <= finding.value <= finding.limit
        limit = f"{finding.least:g} to {finding.limit:g}: {'met' if is_met else 'missed'}"
    elif finding.limit is not None:
        limit = f"≤ {finding.limit:g}: {'met' if finding.value <= finding.limit else 'missed'}"
    elif finding.least is not None:
        limit = f"≥ {finding.least:g}: {'met' if finding.value >= finding.least else 'missed'}"
    return [finding.what, f"{number(finding.value)} {finding.unit}", limit]
