"""What a node can offer when the metadata is lost, or every in-sync copy of a partition is."""

from collections.abc import Mapping

from shardkv_proto.cluster.recovery import CopyStatus, Recollection, Remains
from shardkv_proto.errors import Error, Unavailable
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.rows import Rows
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.runtime import Runtime, Steps
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.sections import ROWS, id_in
from shardkv_server.core.storage.store import Damaged, Span


def recollect(
    runtime: Runtime,
    deletions: RangeDeletions,
    partitions: Mapping[int, HostedPartition],
    *,
    in_touch: bool,
) -> Recollection:
    return Recollection(
        node=runtime.id,
        in_touch=in_touch,
        revision=runtime.map.revision,
        records=dict(runtime.map.encoded),
        copies={partition: _status(hosted) for partition, hosted in partitions.items()},
        deleting_id=max(map(id_in, deletions.pending), default=0),
    )


def _status(hosted: HostedPartition) -> CopyStatus:
    progress, log = hosted.copy.progress, hosted.copy.log
    leading = isinstance(hosted.replica.role, Primary)
    return CopyStatus(progress.state, progress.epoch, leading, *log.last)


def sift(stored: Rows, hosted: HostedPartition, *, drop: bool) -> Steps[Remains]:
    """Count the rows that pass their checksums and those that fail, and perhaps drop the latter."""
    copy, rows, damaged_rows = hosted.copy, 0, 0
    for section, keys in copy.ranges.items() if copy.progress.state != "absent" else ():
        counts = yield from _sift(stored, copy, *keys, drop)
        if section == ROWS:
            rows, damaged_rows = counts
    return Remains(_status(hosted), copy.promised, rows, damaged_rows)


def _sift(
    stored: Rows, copy: Copy, cursor: bytes, end: bytes, drop: bool
) -> Steps[tuple[int, int]]:
    runtime, copy_id = copy.runtime, copy.progress.id
    sound = damaged = 0
    stop = end  # Or a damaged key, until the rows before it have been counted.
    while cursor < end:
        if copy.record.id not in runtime.map.partitions or copy.progress.id != copy_id:
            raise Unavailable(f"partition {copy.record.id} changed while it was read")
        if cursor == stop:
            cursor, stop, damaged = stop + b"\0", end, damaged + 1
            continue
        try:
            items, cursor = copy.store.page(Span(cursor, stop))
            sound += len(items)
        except Damaged as error:
            if error.is_structural:
                raise Error("the structure of the node's data file is damaged") from error
            stop = error.key
            if drop:
                copy.damage(str(error))
                stored.delete(error.key)
        yield
    return sound, damaged
