"""Dividing a transaction among the partitions that it touches, by one node's map."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xxhash import xxh3_128_digest

from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.errors import Unavailable
from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import Write
from shardkv_proto.records import Partition
from shardkv_proto.transactions import Commit, Noted


class Part(NamedTuple):
    partition: Partition
    writes: list[Write]
    reads: list[Noted]

    def renamed(self, commit: Commit) -> int:
        """As the caller knew the table. One that it read only through an index may have any name,
        since the index is renamed with it.
        """
        is_named = self.writes or any(read.stamp < INT_MAX for read in self.reads)
        return commit.renamed.get(self.partition.layout, 0) if is_named else INT_MAX


def _layout(cluster_map: ClusterMap, id: int) -> Layout:
    layout = cluster_map.layout(id)
    if layout is None:
        raise Unavailable("one of the transaction's tables has been dropped")
    return layout


def writes_by_partition(
    cluster_map: ClusterMap, commit: Commit
) -> tuple[dict[int, Part], list[Noted]]:
    """Each with the reads of its written rows, which its locks will keep true. Also the others."""
    parts: dict[int, Part] = {}
    written: dict[tuple[int, bytes], Part] = {}
    for layout, write in commit.writes:
        partition = _layout(cluster_map, layout).at(write.position)
        if (part := parts.get(partition.id)) is None:
            part = parts[partition.id] = Part(partition, [], [])
        part.writes.append(write)
        written[layout, write.position] = part
    others = []
    for read in commit.reads:
        if not read.end and (part := written.get((read.layout, read.start))):
            part.reads.append(read)
        else:
            others.append(read)
    return parts, others


def reads_by_partition(cluster_map: ClusterMap, reads: Iterable[Noted]) -> dict[int, Part]:
    parts: dict[int, Part] = {}
    for read in _with_sources(cluster_map, reads):
        layout = _layout(cluster_map, read.layout)
        found = layout.overlapping(read.start, read.end) if read.end else [layout.at(read.start)]
        for partition in found:
            if partition.id not in parts:
                parts[partition.id] = Part(partition, [], [])
            parts[partition.id].reads.append(read)
    return parts


def _with_sources(cluster_map: ClusterMap, reads: Iterable[Noted]) -> Iterator[Noted]:
    """A rekey seals a table, but not its indexes, whose primaries may not know that they have been
    replaced. So with an index's entry goes a read that fails only if its table no longer serves.
    """
    for read in reads:
        yield read
        table = _layout(cluster_map, read.layout).table
        if table.unique and (source := cluster_map.table_with_id(table.index_of)):
            yield Noted(source.layout, xxh3_128_digest(read.start), b"", INT_MAX)


def lie_within(partition: Partition, reads: Iterable[Noted]) -> bool:
    return all(
        read.layout == partition.layout
        and partition.start <= read.start < partition.end
        and read.end <= partition.end
        for read in reads
    )
