"""Whether values rise with time."""

from collections import Counter
from collections.abc import Sequence
from statistics import StatisticsError, correlation
from typing import Any


def rank_correlation(left: Sequence[Any], right: Sequence[Any]) -> float:
    """Spearman's, from -1 to 1. It is 0 if either side never changes."""
    try:
        return correlation(_ranks(left), _ranks(right))
    except StatisticsError:
        return 0.0


def _ranks(values: Sequence[Any]) -> list[float]:
    """Ties share their average rank. Ranking them as they came would make any flag seem to rise."""
    counts, rank_of, below = Counter(values), {}, 0
    for value in sorted(counts):
        rank_of[value] = below + (counts[value] + 1) / 2
        below += counts[value]
    return [rank_of[value] for value in values]
