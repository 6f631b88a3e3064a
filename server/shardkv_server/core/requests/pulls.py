"""Pages for a backup, which together never show half of an atomic batch.

A batch lies within one hash key, so a page ends at a hash key's edge if it can. If it cannot, it
marks the point of the log that it is as of. The next page then also brings the rows of that hash
key which were copied already up to its own point, from the log.
"""

from shardkv_proto.cluster.backups import Pulled
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.limits import BATCH_ITEMS_MAX
from shardkv_proto.requests import Pull
from shardkv_server.core.partition.effects import decode_effect
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.storage.sections import PREFIX_BYTES
from shardkv_server.core.storage.store import PAGE_BYTES, Span


def read_page(copy: Copy, schema: Schema, pull: Pull) -> Pulled:
    """Raises `Damaged`."""
    commit, version = copy.progress.commit, copy.progress.version
    changes: dict[bytes, bytes] = {}
    added = 0
    if pull.mark:
        edge, index = schema.boundary_at(pull.start), pull.mark[1]
        if not copy.log.base_index <= index <= commit or _mark(copy, index) != pull.mark:
            return Pulled([], 0, edge, (), version)
        for entry in copy.log.following(index, PAGE_BYTES)[: commit - index]:
            index = entry.index
            written = decode_effect(entry.payload).rows if entry.payload else []
            for position, stored, old_size in written:
                if edge <= position < pull.start:
                    changes[position] = stored or b""
                    added += bool(stored) - bool(old_size)
        if index < commit:
            return Pulled([*changes.items()], added, pull.start, _mark(copy, index), version)

    end, size = min(copy.prefix + pull.end, copy.end), min(pull.bytes_max, PAGE_BYTES)
    items, rest = copy.page(Span(copy.prefix + pull.start, end, False, BATCH_ITEMS_MAX, size))
    rows = [(key[PREFIX_BYTES:], stored) for key, stored in items]
    resume, mark = rest[PREFIX_BYTES:], _mark(copy, commit)
    if rest >= end or schema.method != "compound":
        mark = ()
    elif (edge := schema.boundary_at(resume)) > pull.start:
        rows, resume, mark = [row for row in rows if row[0] < edge], edge, ()
    return Pulled([*changes.items(), *rows], added + len(rows), resume, mark, version)


def _mark(copy: Copy, index: int) -> tuple[int, ...]:
    return copy.record.id, index, copy.log.epoch_at(index)
