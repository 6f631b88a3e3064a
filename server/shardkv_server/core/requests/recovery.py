"""What a node can offer when the metadata is lost, or every in-sync copy of a partition is."""

from shardkv_proto.errors import Error, Unavailable
from shardkv_proto.recovery import Holding, Recollection, Remains
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.requests.inspection import Paged
from shardkv_server.core.runtime import Context
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Span


def recollect(context: Context, replicas: dict[int, Replica], *, in_touch: bool) -> Recollection:
    swept = (int.from_bytes(key[1:ROW_PREFIX_BYTES]) for key in context.sweeps.pending)
    return Recollection(
        node=context.id,
        in_touch=in_touch,
        revision=context.map.revision,
        records=dict(context.map.encoded),
        holdings={partition: _holding(replica) for partition, replica in replicas.items()},
        swept_id=max(swept, default=0),
    )


def _holding(replica: Replica) -> Holding:
    progress, log = replica.copy.progress, replica.copy.log
    leading = isinstance(replica.role, Primary)
    return Holding(progress.state, progress.epoch, leading, *log.last)


def sift(replica: Replica, *, drop: bool) -> Paged[Remains]:
    """Count the rows that pass their checksums and those that fail, and perhaps drop the latter."""
    copy, rows, damaged_rows = replica.copy, 0, 0
    if copy.progress.state != "absent":
        rows, damaged_rows = yield from _sift(copy, copy.start, copy.end, drop)
        yield from _sift(copy, *copy.notes, drop)
    logged = copy.log.between(copy.progress.commit, copy.log.last_index)
    version = max([copy.progress.version, *(entry.version for entry in logged)])
    return Remains(_holding(replica), version, rows, damaged_rows)


def _sift(copy: Copy, cursor: bytes, end: bytes, drop: bool) -> Paged[tuple[int, int]]:
    context, copy_id = copy.context, copy.progress.id
    sound = damaged = 0
    stop = end  # Or a damaged key, until the rows before it have been counted.
    while cursor < end:
        if copy.record.id not in context.map.partitions or copy.progress.id != copy_id:
            raise Unavailable(f"partition {copy.record.id} changed while it was read")
        if cursor == stop:
            cursor, stop, damaged = stop + b"\0", end, damaged + 1
            continue
        try:
            items, cursor = context.store.page(Span(cursor, stop))
            sound += len(items)
        except Damaged as error:
            if error.is_structural:
                raise Error("the structure of the node's data file is damaged") from error
            stop = error.key
            if drop:
                copy.damage(str(error))
                context.local_indexes.put_row(error.key, None)
        yield
    return sound, damaged


def adopt(copy: Copy, remains: Copy | None) -> None:
    """Found a copy on whatever is left here of its parent, which may be nothing."""
    sweeps = copy.context.sweeps
    if sweeps.overlap(copy.start, copy.end) or sweeps.overlap(*copy.notes):
        copy.become("absent")
        return
    if remains and remains.progress.state != "absent":
        remains.commit_through(remains.synced_index)
        copy.progress.version = remains.progress.version
    copy.become("whole")
