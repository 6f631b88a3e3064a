"""Sends the sample through the real partitioner, and sees where it lands.

The cost of a design is the round trips of an average request, plus penalties in the same unit.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from math import ceil, log2
from statistics import fmean

from msgspec.structs import replace

from shardkv_cli.advisor.candidates import is_served_by_key, is_served_by_prefixes
from shardkv_cli.advisor.indexing import indexes_for, is_within_hash_key, serving
from shardkv_cli.advisor.model import CandidateKey, Pattern, Reach, Salt, Transaction
from shardkv_cli.advisor.partitioning import Key, Placement, as_it_is, lay_out
from shardkv_cli.advisor.sample import Sample
from shardkv_cli.advisor.study import MEASURES, Study
from shardkv_proto.encoding.salts import BUCKETS_MAX, SALTED_KEYS_MAX
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import can_be_typed, key_options, plain
from shardkv_router.controller.catalog.tables import SPLIT_BYTES_DEFAULT

WINDOWS_MAX = 20
WINDOW_ROWS_PER_NODE_MIN = 60
# Salt is tried on the hash keys that are each so much of one node's fair share.
SALT_AT_NODE_SHARES = (0.75, 0.25)
NEW_SALTS_MAX = 8
BUCKETS_MIN = 8
ONE_NODE_SHARE = 0.8  # Above this, the cluster writes no faster than one machine.
_SALT_ROWS_MIN = 50


def replay(study: Study, schema: Schema) -> Iterator[CandidateKey]:
    """The design as it is, and salted if it has heavy hash keys."""
    record = study.live.record if study.live and study.live.record.schema == schema else None
    shares = _heavy_shares(study, schema) if schema.method == "compound" else {}
    present = {
        key: Salt(list(map(plain, key)), len(salt.buckets), shares.get(key, 0), exists=True)
        for salt in (record.salts if record else ())
        for key in [schema.decode(salt.prefix)]
    }
    choices = [_new_salts(study, shares, present, least) for least in SALT_AT_NODE_SHARES]

    def tried(salts: dict[Key, Salt]) -> CandidateKey:
        placement = lay_out(study, schema, salts, skewed=any(choices))
        return _Replay(study, schema, salts, placement).candidate()

    plainly = tried(present)
    if record:
        # Its figures are today's. But a rebalance mends an uneven layout, so that costs it nothing.
        today = _Replay(study, schema, present, as_it_is(study, present)).candidate()
        plainly = replace(today, cost=min(today.cost, plainly.cost))
    yield plainly
    if any(choices) and plainly.unique:
        distinct = {len(salts): salts for salts in choices if salts}.values()
        yield min((tried(present | salts) for salts in distinct), key=lambda each: each.cost)


def _heavy_shares(study: Study, schema: Schema) -> dict[Key, float]:
    """Of the rows or of the writes, the heaviest first."""
    shares: dict[Key, float] = {}
    for sample in (study.data, study.writes):
        counts = Counter(study.keys(sample, schema.names[: len(schema.hashed)]))
        for key, count in counts.most_common(SALTED_KEYS_MAX):
            if count >= _SALT_ROWS_MIN:
                shares[key] = max(shares.get(key, 0), round(count / counts.total(), 4))
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _new_salts(
    study: Study, shares: dict[Key, float], present: dict[Key, Salt], least: float
) -> dict[Key, Salt]:
    heavy = [key for key in shares if study.nodes > 1 and shares[key] * study.nodes > least]
    heavy = [key for key in heavy if key not in present and can_be_typed(key)]
    return {
        key: Salt(list(map(plain, key)), _buckets(shares[key] * study.nodes), shares[key])
        for key in heavy[: min(NEW_SALTS_MAX, SALTED_KEYS_MAX - len(present))]
    }


def _buckets(node_shares: float) -> int:
    return min(max(BUCKETS_MIN, 1 << max(ceil(log2(4 * node_shares)), 0)), BUCKETS_MAX)


class _Replay:
    def __init__(
        self, study: Study, schema: Schema, salts: dict[Key, Salt], placement: Placement
    ) -> None:
        self._study, self._schema, self._salts, self._placement = study, schema, salts, placement
        self._rises = not schema.hashed and study.rises(schema.names[0])
        self._count = len(placement.starts)
        self._indexes = indexes_for(study, schema)
        self._stored = self._place(study.data)
        self._written = self._stored if study.writes is study.data else self._place(study.writes)

    def _place(self, sample: Sample) -> list[int]:
        """The number of each picked row's partition."""
        positions = map(self._schema.position, self._study.keys(sample, self._schema.names))
        return list(map(self._placement.number_at, positions))

    def candidate(self) -> CandidateKey:
        study, schema, workload = self._study, self._schema, self._study.workload
        sizes = study.data.picked_sizes()
        node_shares = self._by_node(self._stored, sizes)
        windows = list(self._windows())
        served = [self._serve(pattern) for pattern in workload.reads]
        transactions = [self._transact(pattern) for pattern in workload.transactions]
        data_share, write_share = max(node_shares), fmean(map(max, windows))
        trips = [each for _, each in served] + [1 + 2 * t.crossing_share for t in transactions]
        weights = [pattern.weight for pattern in (*workload.reads, *workload.transactions)]
        cost = (fmean(trips, weights) if trips else 1) + self._penalties(data_share, write_share)
        overwritten, ordered = study.overwritten(schema.names), schema.names[len(schema.hashed) :]
        return CandidateKey(
            label=" ".join(key_options(schema)) + ", salted" * bool(self._salts),
            method=schema.method,
            hash=schema.names[: len(schema.hashed)],
            sort=ordered if schema.hashed else [],
            range=[] if schema.hashed else ordered,
            salt=list(self._salts.values()),
            indexes=self._indexes,
            partitions=self._placement.partitions,
            unique=not overwritten,
            overwritten=overwritten,
            data_share=data_share,
            write_share=round(write_share, 4),
            node_shares=node_shares,
            partition_shares=_shares(self._count, self._stored, sizes),
            windows=windows,
            reach=[reach for reach, _ in served],
            transactions=transactions,
            rises=self._rises,
            current=bool(study.live and study.live.record.schema == schema),
            unproven=study.is_unproven(schema.names),
            cost=round(cost, 3),
        )

    def _windows(self) -> Iterator[list[float]]:
        rows = len(self._written)
        cuts = min(max(rows // (WINDOW_ROWS_PER_NODE_MIN * self._study.nodes), 1), WINDOWS_MAX)
        for n in range(cuts):
            placed = self._written[rows * n // cuts : rows * (n + 1) // cuts]
            # Boundaries are cut with hindsight here. A real one cannot lie among keys yet to come.
            yield self._by_node(placed[:1] if self._rises else placed)

    def _by_node(self, placed: list[int], sizes: Sequence[int] = ()) -> list[float]:
        return _shares(self._study.nodes, [self._placement.primaries[n] for n in placed], sizes)

    def _penalties(self, data_share: float, write_share: float) -> float:
        study, schema = self._study, self._schema
        leaders = schema.names[: len(schema.hashed) or 1]
        # Each source's rows grow for ever, and a hash key's cannot be split.
        outgrows = (
            schema.method == "compound"
            and study.size_bytes * study.rows_per_value(leaders) / study.data.rows
            > SPLIT_BYTES_DEFAULT
            and study.is_steady(leaders)
        )
        return (
            0.6 * log2(write_share * study.nodes)
            + 0.2 * log2(data_share * study.nodes)
            + 2.0 * (self._rises or (study.nodes > 1 and write_share > ONE_NODE_SHARE))
            + 0.3 * outgrows
            + 0.3 * (not schema.hashed and study.columns[leaders[0]].type in MEASURES)
            + 0.7 * (not schema.hashed and not study.is_steady(leaders))  # Tuned to the sample.
            + 0.1 * sum(not salt.exists for salt in self._salts.values())
            + 0.1 * sum(index.scope == "global" for index in self._indexes)
            + 0.02 * len(schema.names)
            + 0.1 * (schema.method == "compound" and not self._is_scanned())
        )

    def _is_scanned(self) -> bool:
        return any(
            p.ranged and is_served_by_key(self._schema, p) for p in self._study.workload.reads
        )

    def _serve(self, pattern: Pattern) -> tuple[Reach, float]:
        """How far a read reaches, and its cost in round trips."""
        study, schema, name = self._study, self._schema, str(pattern)

        def opposes(names: Sequence[str], descending: Sequence[str]) -> bool:
            is_opposite = pattern.descending not in (None, pattern.ranged in descending)
            return is_opposite and pattern.ranged in names  # Otherwise there is only one row.

        reverse = opposes(
            schema.names, [column.name for column in schema.columns if column.descending]
        )
        if is_served_by_key(schema, pattern):
            return Reach(name, "key", self._touched(pattern), reverse=reverse), 1
        if not (index := serving(study, self._indexes, pattern)):
            assert is_served_by_prefixes(study, schema, pattern)
            return Reach(name, "key prefixes", self._count, reverse=reverse), 1.5
        # An index gives a scan's rows in order, but each page must be fetched from all over.
        trips = 4 if pattern.ranged and pattern.equal else 2
        reverse = opposes(index.on, index.descending)
        if index.scope == "global":
            fetched = self._scattered(pattern) if pattern.equal else self._count
            return Reach(name, "global index", fetched, index.name, reverse), trips
        if is_within_hash_key(schema, pattern):
            return Reach(name, "local index", self._touched(pattern), index.name, reverse), 1.2
        return Reach(name, "local index", self._count, index.name, reverse), trips + 0.5

    def _touched(self, pattern: Pattern) -> float:
        if not pattern.equal or set(self._schema.names) <= set(pattern.equal):
            return 1
        keys = self._study.keys(self._study.data, pattern.equal)
        return round(len(set(zip(keys, self._stored, strict=True))) / len(set(keys)), 1)

    def _scattered(self, pattern: Pattern) -> float:
        """The partitions that hold the rows of one value, if the key takes no account of it."""
        matches = self._study.rows_per_value(pattern.equal)
        return float(round(self._count * (1 - (1 - 1 / self._count) ** matches), 1))

    def _transact(self, pattern: Pattern) -> Transaction:
        """Rows stay together if they share what places them, unless salt parts them."""
        schema = self._schema
        placing = schema.names[: len(schema.hashed) or 1]
        if not set(placing) <= set(pattern.equal):
            return Transaction(list(pattern.equal), 1.0)
        keys = self._study.keys(self._study.data, placing)
        return Transaction(list(pattern.equal), round(fmean(k in self._salts for k in keys), 4))


def _shares(count: int, owners: list[int], sizes: Sequence[int]) -> list[float]:
    totals = [0] * count
    for owner, size in zip(owners, sizes or repeat(1), strict=False):
        totals[owner] += size
    whole = sum(totals)
    return [round(total / whole, 4) for total in totals]
