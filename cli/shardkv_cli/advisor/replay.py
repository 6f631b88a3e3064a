"""Sends the sample through the real partitioner, and sees where it lands.

The cost of a design is the round trips of an average read, plus penalties in the same unit.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from math import ceil, log2
from statistics import fmean
from typing import Any

from shardkv_cli.advisor.candidates import index_for, is_served_by_key, is_served_by_prefixes
from shardkv_cli.advisor.model import CandidateKey, IndexAdvice, Pattern, Reach, Salt
from shardkv_cli.advisor.partitioning import lay_out
from shardkv_cli.advisor.sample import Sample
from shardkv_cli.advisor.study import MEASURES, Study
from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.salts import BUCKETS_MAX, salted
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import key_options, plain
from shardkv_router.controller.catalog.tables import SPLIT_BYTES_DEFAULT
from shardkv_router.controller.rekey.shadow import choose_buckets

WINDOWS_MAX = 20
WINDOW_ROWS_PER_NODE_MIN = 60
SALT_AT_NODE_SHARES = 0.75  # A hash key is salted if it alone is so much of one node's fair share.
SALTED_KEYS_MAX = 8
BUCKETS_MIN = 8
ONE_NODE_SHARE = 0.8  # Above this, the cluster writes no faster than one machine.
_SALT_ROWS_MIN = 50

Key = tuple[Any, ...]


def replay(study: Study, schema: Schema) -> Iterator[CandidateKey]:
    """The design as it is, and salted if it has heavy hash keys."""
    heavy = _heavy_keys(study, schema) if schema.method == "compound" else {}
    yield _Replay(study, schema, {}, skewed=bool(heavy)).candidate()
    if heavy and not study.overwritten(schema.names):
        yield _Replay(study, schema, heavy, skewed=True).candidate()


def _heavy_keys(study: Study, schema: Schema) -> dict[Key, Salt]:
    shares: dict[Key, float] = {}
    for sample in (study.data, study.writes):
        counts = Counter(study.keys(sample, schema.names[: len(schema.hashed)]))
        for key, count in counts.most_common(SALTED_KEYS_MAX):
            if count >= _SALT_ROWS_MIN:
                shares[key] = max(shares.get(key, 0), count / counts.total())
    return {
        key: Salt(list(map(plain, key)), _buckets(share * study.nodes), round(share, 3))
        for key, share in sorted(shares.items(), key=lambda item: -item[1])[:SALTED_KEYS_MAX]
        if study.nodes > 1 and share * study.nodes > SALT_AT_NODE_SHARES
    }


def _buckets(node_shares: float) -> int:
    return min(max(BUCKETS_MIN, 1 << ceil(log2(4 * node_shares))), BUCKETS_MAX)


class _Replay:
    def __init__(self, study: Study, schema: Schema, salts: dict[Key, Salt], skewed: bool) -> None:
        self._study, self._schema, self._salts = study, schema, salts
        self._rises = not schema.hashed and study.columns[schema.names[0]].monotonic
        self._partitions, layout = lay_out(study, schema, skewed=skewed)
        self._primaries = [int(partition.primary) for partition in layout.partitions]
        self._stored = self._place(layout, study.data)
        self._written = (
            self._stored if study.writes is study.data else self._place(layout, study.writes)
        )

    def _place(self, layout: Layout, sample: Sample) -> list[int]:
        """The number of each picked row's partition."""
        schema, partitions = self._schema, layout.partitions
        wanted = [(schema.prefix(key), salt.buckets) for key, salt in self._salts.items()]
        salts = choose_buckets(wanted, partitions)
        numbers = {partition.id: n for n, partition in enumerate(partitions)}
        positions = map(schema.position, self._study.keys(sample, schema.names))
        return [numbers[layout.at(salted(salts, position)).id] for position in positions]

    def candidate(self) -> CandidateKey:
        study, schema, count = self._study, self._schema, len(self._primaries)
        sizes = study.data.picked_sizes()
        node_shares = self._by_node(self._stored, sizes)
        windows = list(self._windows())
        served = [self._serve(pattern) for pattern in study.workload.patterns]
        indexes = _fewest([index for _, index, _ in served if index])
        data_share, write_share = max(node_shares), fmean(map(max, windows))
        weights = [pattern.weight for pattern in study.workload.patterns]
        trips = fmean([each for *_, each in served], weights) if served else 1
        overwritten, ordered = study.overwritten(schema.names), schema.names[len(schema.hashed) :]
        return CandidateKey(
            label=" ".join(key_options(schema)) + ", salted" * bool(self._salts),
            method=schema.method,
            hash=schema.names[: len(schema.hashed)],
            sort=ordered if schema.hashed else [],
            range=[] if schema.hashed else ordered,
            salt=list(self._salts.values()),
            indexes=indexes,
            partitions=self._partitions,
            unique=not overwritten,
            overwritten=overwritten,
            data_share=data_share,
            write_share=round(write_share, 4),
            node_shares=node_shares,
            partition_shares=_shares(count, self._stored, sizes),
            windows=windows,
            reach=[reach for reach, *_ in served],
            cost=round(trips + self._penalties(data_share, write_share, indexes), 3),
        )

    def _windows(self) -> Iterator[list[float]]:
        rows = len(self._written)
        cuts = min(max(rows // (WINDOW_ROWS_PER_NODE_MIN * self._study.nodes), 1), WINDOWS_MAX)
        for n in range(cuts):
            placed = self._written[rows * n // cuts : rows * (n + 1) // cuts]
            # Boundaries are cut with hindsight here. A real one cannot lie among keys yet to come.
            yield self._by_node(placed[:1] if self._rises else placed)

    def _by_node(self, placed: list[int], sizes: Sequence[int] = ()) -> list[float]:
        return _shares(self._study.nodes, [self._primaries[n] for n in placed], sizes)

    def _penalties(
        self, data_share: float, write_share: float, indexes: list[IndexAdvice]
    ) -> float:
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
            + 0.1 * len(self._salts)
            + 0.1 * sum(index.scope == "global" for index in indexes)
            + 0.02 * len(schema.names)
            + 0.1 * (schema.method == "compound" and not self._is_scanned())
        )

    def _is_scanned(self) -> bool:
        patterns = self._study.workload.patterns
        return any(p.ranged and is_served_by_key(self._schema, p) for p in patterns)

    def _serve(self, pattern: Pattern) -> tuple[Reach, IndexAdvice | None, float]:
        """How far a request reaches, the index that it needs, and its cost in round trips."""
        study, count, name = self._study, len(self._primaries), str(pattern)
        if is_served_by_key(self._schema, pattern):
            return Reach(name, "key", self._touched(pattern)), None, 1
        if is_served_by_prefixes(study, self._schema, pattern):
            return Reach(name, "key", count), None, 1.5
        index = index_for(study, pattern)
        # An index gives a scan's rows in order, but each page must be fetched from all over.
        trips = 4 if pattern.ranged and pattern.equal else 2
        if index.scope == "local":
            return Reach(name, "local index", count), index, trips + 0.5
        matches = study.rows_per_value(pattern.equal) if pattern.equal else count
        fetched = count * (1 - (1 - 1 / count) ** matches)
        return Reach(name, "global index", round(1 + fetched, 1)), index, trips

    def _touched(self, pattern: Pattern) -> float:
        if not pattern.equal or set(self._schema.names) <= set(pattern.equal):
            return 1
        keys = self._study.keys(self._study.data, pattern.equal)
        return round(len(set(zip(keys, self._stored, strict=True))) / len(set(keys)), 1)


def _shares(count: int, owners: list[int], sizes: Sequence[int]) -> list[float]:
    totals = [0] * count
    for owner, size in zip(owners, sizes or repeat(1), strict=False):
        totals[owner] += size
    whole = sum(totals)
    return [round(total / whole, 4) for total in totals]


def _fewest(indexes: list[IndexAdvice]) -> list[IndexAdvice]:
    """An index also serves whatever needs only its leading columns."""
    kept: list[IndexAdvice] = []
    for index in sorted(indexes, key=lambda index: -len(index.on)):
        alike = (other for other in kept if (other.scope, other.by) == (index.scope, index.by))
        if not any(other.on[: len(index.on)] == index.on for other in alike):
            kept.append(index)
    return kept
