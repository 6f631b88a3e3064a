"""Admission of a transaction: its limits, and whether each of its tables can take part."""

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.salts import salt_of
from shardkv_proto.errors import UNDECODABLE, InvalidRequest
from shardkv_proto.evaluation import invalid
from shardkv_proto.limits import (
    PARTITIONS_MAX,
    TRANSACTION_BYTES_MAX,
    TRANSACTION_READ_BYTES_MAX,
    TRANSACTION_READS_MAX,
    TRANSACTION_WRITES_MAX,
)
from shardkv_proto.operations import REQUEST_ID_BYTES, Detail, Kind, Outcome, Status, Write
from shardkv_proto.records import Table
from shardkv_proto.transactions import Commit, Noted, decode_commit
from shardkv_server.core.requests import admission

PIECES_MAX = TRANSACTION_READS_MAX + 4 * PARTITIONS_MAX  # Reads, once cut at partitions' edges.
_ITEM_BYTES = 200  # What Python spends on holding a write or a read.
_KINDS = frozenset({Kind.PUT, Kind.UPDATE, Kind.DELETE, Kind.CHECK})


def decode(encoded: bytes, read_only: bool) -> Commit:
    """And check all that needs no map."""
    try:
        commit = decode_commit(encoded)
    except UNDECODABLE as error:
        raise InvalidRequest(
            f"the commit is malformed, or past the transaction limit of {TRANSACTION_WRITES_MAX:,} "
            f"writes and {TRANSACTION_READS_MAX:,} reads: {error}"
        ) from None
    if not commit.request_id:
        if commit.writes or not commit.reads:
            raise InvalidRequest("a commit with no request id has reads, and no writes")
    elif read_only:
        raise InvalidRequest("a commit in a read-only request has no request id")
    elif len(commit.request_id) != REQUEST_ID_BYTES:
        raise InvalidRequest(f"a request id is {REQUEST_ID_BYTES} bytes long")
    elif len(commit.home_position) >= len(END):
        raise InvalidRequest("the transaction's home is not a position")
    elif commit.reads and not commit.writes:
        raise InvalidRequest("a read-only commit has no request id")
    if len(encoded) > min(TRANSACTION_BYTES_MAX, TRANSACTION_READ_BYTES_MAX):
        _check_sizes(commit)
    return commit


def _check_sizes(commit: Commit) -> None:
    if sum(len(w.position) + w.size_bytes for _, w in commit.writes) > TRANSACTION_BYTES_MAX:
        raise InvalidRequest(
            f"the transaction limit is {TRANSACTION_BYTES_MAX >> 20} MiB of writes"
        )
    if sum(len(read.start) + len(read.end) for read in commit.reads) > TRANSACTION_READ_BYTES_MAX:
        raise InvalidRequest(
            f"the transaction limit is {TRANSACTION_READ_BYTES_MAX >> 20} MiB of keys that are read"
        )


def decoded_bytes(commit: Commit) -> int:
    """Beyond those that it was sent as."""
    return _ITEM_BYTES * (len(commit.writes) + len(commit.reads))


def home_refusal(layout: Layout | None, commit: Commit) -> Outcome | None:
    try:
        return _table_refusal(layout, commit, is_written=True)
    except InvalidRequest as error:
        return invalid(error)


def refusal(cluster_map: ClusterMap, commit: Commit) -> Outcome | None:
    """A CONFLICT is final, and so is for the home to log."""
    layouts: dict[int, Layout] = {}
    try:
        for ids, is_written in (
            ([id for id, _ in commit.writes], True),
            ([read.layout for read in commit.reads], False),
        ):
            for id in dict.fromkeys(ids):
                layout = cluster_map.layout(id)
                if outcome := _table_refusal(layout, commit, is_written=is_written):
                    return outcome
                assert layout
                layouts[id] = layout
        if sum([_check_read(layouts[read.layout], read) for read in commit.reads]) > PIECES_MAX:
            raise InvalidRequest("the transaction's scans cover the same partitions too often")
    except InvalidRequest as error:
        return invalid(error)
    for index, (id, write) in enumerate(commit.writes):
        try:
            _check_write(layouts[id].table, index, write)
        except InvalidRequest as error:
            return replace(invalid(error), detail=Detail(code=error.code, index=index))
    return None


def _table_refusal(layout: Layout | None, commit: Commit, *, is_written: bool) -> Outcome | None:
    if layout is None:
        return _retry(admission.UNKNOWN_LAYOUT.message)
    table = layout.table
    if table.is_shadow or table.restoring:
        return _retry(f"table {table.name!r} is being filled")
    if table.retired or commit.renamed.get(table.layout, 0) < table.renamed.revision:
        change = "given another layout" if table.retired else "renamed"
        if is_written:
            return _retry(f"one of the transaction's tables has been {change}")
        reason = f"a table that the transaction read has since been {change}"
        return Outcome(Status.CONFLICT, value=reason.encode())
    admission.check_transactional(table, is_written=is_written)
    return None


def _retry(reason: str) -> Outcome:
    return Outcome(Status.RETRY, value=reason.encode())


def _check_read(layout: Layout, read: Noted) -> int:
    """Returns how many partitions it touches."""
    if read.end and layout.table.unique:
        raise InvalidRequest(
            "a transaction reads single entries of a unique index, and no interval"
        )
    if read.end:
        admission.check_interval("a read", read.start, read.end)
        return len(layout.overlapping(read.start, read.end))
    if len(read.start) > len(END) or salt_of(layout.table.salts, read.start):
        raise InvalidRequest("a read is not of a stored position")
    return 1


def _check_write(table: Table, index: int, write: Write) -> None:
    if write.ordinal != index:
        raise InvalidRequest("the ordinal of a transaction's write is its place in the list")
    if write.kind not in _KINDS:
        raise InvalidRequest("a transaction holds puts, updates, deletes and checks")
    if write.returns_old:
        raise InvalidRequest("the writes of a transaction cannot return the old rows")
    admission.admit_write(
        table, replace(write, kind=Kind.DELETE) if write.kind == Kind.CHECK else write
    )
