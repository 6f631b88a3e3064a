"""A sample and a workload, checked and measured, and the questions that designs ask of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil
from random import Random
from statistics import fmean, pvariance
from typing import Any
from uuid import UUID

from shardkv_cli.advisor.columns import is_nameable, profile
from shardkv_cli.advisor.model import NODES_MAX, ColumnProfile, Pattern, Workload
from shardkv_cli.advisor.sample import Sample
from shardkv_proto.encoding.indexes import INDEX_COLUMNS_MAX, INDEXES_MAX
from shardkv_proto.encoding.text import did_you_mean
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import KEY_BYTES_MAX, KEY_COLUMNS_MAX

# What one node is planned to carry. It leaves room for the log, indexes and failovers.
NODE_BYTES = 200 * 10**9
NODE_RATE_PER_S = 5_000
COPIES = 3
MEASURES = ("float", "decimal")  # Types that measure a thing, and seldom name one.


class Study:
    def __init__(self, data: Sample, writes: Sample, workload: Workload) -> None:
        if not data.rows:
            raise InvalidRequest("there are no rows to go by")
        if len(workload.patterns) > INDEXES_MAX:
            raise InvalidRequest(f"give at most {INDEXES_MAX} access patterns")
        self.data, self.writes, self.workload = data, writes, workload
        self.columns = {name: profile(data, writes, name) for name in data.types}
        for pattern in workload.patterns:
            self._check(pattern)
        self.size_bytes = workload.expected_bytes or data.size_bytes
        rate = workload.rate_per_s or 0
        self.fits_one_machine = self.size_bytes <= NODE_BYTES and rate <= NODE_RATE_PER_S
        needed = max(COPIES * self.size_bytes / NODE_BYTES, rate / NODE_RATE_PER_S, COPIES)
        self.nodes_needed = ceil(needed)
        self.nodes = workload.nodes or min(self.nodes_needed, NODES_MAX)
        # A column to add, where nothing in the rows tells them apart.
        self.new_id = "row_id"
        while self.new_id in self.columns:
            self.new_id += "_"
        self.columns[self.new_id] = ColumnProfile(name=self.new_id, type="uuid", width=16)

    def _check(self, pattern: Pattern) -> None:
        if len(pattern.names) > INDEX_COLUMNS_MAX:
            raise InvalidRequest(f"--{pattern}: name at most {INDEX_COLUMNS_MAX} columns")
        for name in pattern.names:
            if name not in self.columns:
                hint = did_you_mean(name, self.columns)
                raise InvalidRequest(f"--{pattern}: the rows have no column {name!r}{hint}")
            column = self.columns[name]
            if column.distinct is None or not is_nameable(name):
                raise InvalidRequest(
                    f"--{pattern}: {name!r} can be neither a key nor indexed, since {column.unfit}"
                )

    def keys(self, sample: Sample, names: Iterable[str]) -> list[tuple[Any, ...]]:
        """The picked rows' values."""
        dice = Random(0)
        columns = [
            [UUID(int=dice.getrandbits(128)) for _ in sample.picks]
            if name == self.new_id
            else sample.picked(name)
            for name in names
        ]
        return list(zip(*columns, strict=True)) if columns else [()] * len(sample.picks)

    def can_be_key(self, names: Sequence[str]) -> bool:
        columns = [self.columns[name] for name in names]
        fits = len(names) <= KEY_COLUMNS_MAX and sum(c.width for c in columns) <= KEY_BYTES_MAX
        return fits and not any(column.unfit for column in columns)

    def overwritten(self, names: Sequence[str]) -> int:
        if self.new_id in names or any(self._is_id(name) for name in names):
            return 0
        return self.data.repeats(names).rows

    def tie_breakers(self, names: Sequence[str]) -> list[str]:
        """As few more columns as make a key unique, and measurements only as a last resort."""
        others = [n for n in self.data.types if n not in names and self.can_be_key([*names, n])]
        others.sort(key=self._preference)
        exact = [name for name in others if self.columns[name].type not in MEASURES]
        for usable in (exact, others):
            if (added := self._break_ties(list(names), usable)) is not None:
                return added
        return [self.new_id]

    def _break_ties(self, names: list[str], usable: list[str]) -> list[str] | None:
        added: list[str] = []
        while not (key := names + added) or self.overwritten(key):
            left = [n for n in usable if n not in added and self.can_be_key([*key, n])]
            best = next(filter(self._is_id, left), None) or self._best_at_parting(key, left)
            if best is None:
                return None
            added.append(best)
        for name in added[-2::-1]:  # A later column may have made an earlier one needless.
            if not self.overwritten([n for n in names + added if n != name]):
                added.remove(name)
        return added

    def _best_at_parting(self, key: list[str], names: list[str]) -> str | None:
        if not key:
            return max(names, key=lambda name: self.columns[name].distinct or 0, default=None)
        pairs = self.data.repeats(key).examples
        numbers = sorted({number for pair in pairs for number in pair})
        parted = {}
        for name in names:
            value = dict(zip(numbers, self.data.at(name, numbers), strict=True))
            parted[name] = sum(value[one] != value[other] for one, other in pairs)
        return max(filter(parted.get, names), key=parted.__getitem__, default=None)

    def _is_id(self, name: str) -> bool:
        return self.columns[name].distinct == self.data.rows

    def _preference(self, name: str) -> tuple[bool, bool, int]:
        """Among equals: what is looked up anyway, then what is not unique by luck, then short."""
        looked_up = any(p.access == "lookup" and name in p.equal for p in self.workload.patterns)
        return not looked_up, self.columns[name].type == "timestamp", self.columns[name].width

    def rows_per_value(self, names: Sequence[str]) -> float:
        return self.data.rows / (self.data.rows - self.overwritten(names))

    def is_steady(self, names: Sequence[str]) -> bool:
        """Whether the values are a fixed set of sources that take turns, as sensors are.

        Their counts then differ far less than chance would make them.
        """
        if len(names) != 1 or self.rows_per_value(names) < 20:
            return False
        counts: Counter[Any] = Counter()
        for values in self.data.chunks(names[0]):
            counts.update(values)
            if len(counts) > len(self.data.picks):
                return False
        return pvariance(counts.values()) < fmean(counts.values()) / 4
