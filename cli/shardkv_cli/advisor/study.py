"""A sample and a workload, checked and measured, and the questions that designs ask of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil
from random import Random
from typing import Any
from uuid import UUID

from msgspec.structs import replace

from shardkv_cli.advisor.columns import is_nameable, profile
from shardkv_cli.advisor.model import NODES_MAX, ColumnProfile, LiveTable, Workload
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
CHANGES = "updates change it"


class Study:
    def __init__(
        self, data: Sample, writes: Sample, workload: Workload, live: LiveTable | None
    ) -> None:
        if not data.rows:
            raise InvalidRequest("there are no rows to go by")
        if len(workload.patterns) + len(workload.unique) > INDEXES_MAX:
            raise InvalidRequest(f"give at most {INDEXES_MAX} access patterns")
        self.data, self.writes, self.workload, self.live = data, writes, workload, live
        self.columns = {name: profile(data, writes, name) for name in data.types}
        self.kept = live.record.schema.names if live else []  # In any new key too.
        self.changing = {*(workload.changing or ()), *(live.history.changed if live else ())}
        self._take_declarations()
        self._check_workload()
        self.size_bytes = max(workload.expected_bytes or 0, data.size_bytes)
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
        self.identities = self._identities()

    def _take_declarations(self) -> None:
        """A live table's types hold whatever the values look like, and no key field can change."""
        if self.live:
            record = self.live.record
            types = {c.name: c.type for index in record.live_indexes for c in index.columns}
            types |= {c.name: c.type for c in record.schema.columns}
            for name, declared in types.items():
                if (found := self.columns.get(name)) and found.distinct is not None:
                    self.columns[name] = replace(found, type=declared)
        for name in self.changing & self.columns.keys() - set(self.kept):
            self.columns[name] = replace(
                self.columns[name], unfit=self.columns[name].unfit or CHANGES
            )

    def _check_workload(self) -> None:
        workload = self.workload
        for pattern in workload.patterns:
            self._check_indexable(f"--{pattern}", pattern.names)
        for names in workload.unique:
            option = f"--unique {','.join(names)}"
            self._check_indexable(option, names)
            if clashes := self.data.clashes(names):
                raise InvalidRequest(
                    f"{option}: the value of an earlier row comes again in {clashes:,} of the "
                    "rows, so a unique index would refuse them"
                )
        for name in workload.changing or ():
            self._check_known("--changes", name)

    def _check_known(self, option: str, name: str) -> None:
        if name not in self.columns:
            hint = did_you_mean(name, self.columns)
            raise InvalidRequest(f"{option}: the rows have no column {name!r}{hint}")

    def _check_indexable(self, option: str, names: Sequence[str]) -> None:
        if len(names) > INDEX_COLUMNS_MAX:
            raise InvalidRequest(f"{option}: name at most {INDEX_COLUMNS_MAX} columns")
        for name in names:
            self._check_known(option, name)
            column = self.columns[name]
            if column.distinct == 0 or column.type == "empty":
                raise InvalidRequest(f"{option}: no row has a value in {name!r}")
            if column.distinct is None or not is_nameable(name):
                hint = f": name a part, as {name}.colour or {name}[]" * (column.type == "nested")
                raise InvalidRequest(
                    f"{option}: {name!r} can be neither a key nor indexed, "
                    f"since {column.unfit}{hint}"
                )

    def _identities(self) -> list[Sequence[str]]:
        """Sets of columns that name a row for good. Any others may be unique only by luck."""
        if self.kept:
            return [self.kept]
        declared: list[Sequence[str]] = [n for n in self.workload.unique if self.can_be_key(n)]
        lookups = (p.equal for p in self.workload.reads if p.access == "lookup")
        looked_up = (n for n in lookups if self.can_be_key(n) and not self.overwritten(n))
        serials: list[Sequence[str]] = [
            [c.name]
            for c in self.columns.values()
            if (c.type == "uuid" or (c.type == "int" and c.monotonic))
            and self._is_id(c.name)
            and self.can_be_key([c.name])
        ]
        return declared or list(looked_up) or serials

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
        fits |= set(names) == set(self.kept)
        return fits and not any(c.unfit and c.name not in self.kept for c in columns)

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
        """Whether the values are a fixed set of sources, none far busier than the rest."""
        if len(names) != 1 or self.rows_per_value(names) < 20:
            return False
        counts = Counter(self.data.picked(names[0]))
        return max(counts.values()) < 2.5 * counts.total() / len(counts)

    def rises(self, name: str) -> bool:
        """Whether new rows have ever higher values, or ever lower.

        An export or a bulk load hides that, so a time is taken to, unless a live key begins with it
        and shows otherwise.
        """
        column, schema = self.columns[name], self.live.record.schema if self.live else None
        is_shown = schema is not None and not schema.hashed and schema.names[0] == name
        return column.monotonic or (column.type == "timestamp" and not is_shown)

    def is_unproven(self, names: Iterable[str]) -> bool:
        """Whether a live table's key would gain a field that, for all we know, updates change."""
        return bool(self.kept) and self.workload.changing is None and set(names) != set(self.kept)
