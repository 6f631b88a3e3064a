"""Working out what a transaction's writes to one partition would do, without doing it."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardkv_proto.encoding.rows import HEADER
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.evaluation import invalid
from shardkv_proto.limits import (
    TRANSACTION_BYTES_MAX,
    TRANSACTION_ELEMENTS_MAX,
    TRANSACTION_HISTORY_BYTES_MAX,
)
from shardkv_proto.operations import Detail, Kind, Outcome, Status, Write
from shardkv_server.core.features.transactions.entry import SharedEntry
from shardkv_server.core.features.transactions.messages import Cost, UniqueChange
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.outbox.queue import logged_bytes
from shardkv_server.core.partition.rows import RowChange

# A home's writes are one entry, however full. So these bound what its rows will owe to indexes,
# and what they owe already, which is logged again with them.
OWED_BYTES_MAX = 12 << 20
RELOGGED_BYTES_MAX = 1 << 20
_FEW_ITEMS = 1_000  # Too few to come near that.
_ELEMENT_BYTES = 400  # What Python spends on holding its entry.

_CHECK = int(Kind.CHECK)
_EXPIRING = Outcome(
    Status.RETRY, value=b"the transaction's rows have expired, and are being deleted"
)


def _past_limit(what: str) -> Outcome:
    return Outcome(Status.INVALID, value=what.encode())


_TOO_LARGE = _past_limit(
    f"the rows are past the transaction limit of {TRANSACTION_BYTES_MAX >> 20} MiB"
)
_TOO_MUCH_HISTORY = _past_limit(
    f"the rows are past the transaction limit of {TRANSACTION_HISTORY_BYTES_MAX >> 20} MiB, "
    "which counts them before and after the writes"
)
_TOO_MANY_ELEMENTS = _past_limit(
    f"the rows are past the transaction limit of {TRANSACTION_ELEMENTS_MAX:,} "
    "indexed elements, which counts them before and after the writes"
)
_TOO_MANY_ENTRIES = _past_limit(
    f"the index entries of one partition's rows are past the transaction limit of "
    f"{OWED_BYTES_MAX >> 20} MiB"
)


class Staged(NamedTuple):
    changes: dict[bytes, tuple[bytes | None, bytes | None]]  # Each row's net change: old and new.
    shown: dict[int, bytes]  # The row after each update, by its ordinal.
    cost: Cost
    unique: Sequence[UniqueChange]

    @property
    def needs_claims(self) -> bool:
        return any(is_gained for *_, is_gained in self.unique)

    @property
    def memory_bytes(self) -> int:
        """What each copy will have to hold at once, as it takes the rows in."""
        return self.cost.history_bytes + self.cost.elements * _ELEMENT_BYTES


def excess(cost: Cost) -> Outcome | None:
    if cost.row_bytes > TRANSACTION_BYTES_MAX:
        return _TOO_LARGE
    if cost.history_bytes > TRANSACTION_HISTORY_BYTES_MAX:
        return _TOO_MUCH_HISTORY
    return _TOO_MANY_ELEMENTS if cost.elements > TRANSACTION_ELEMENTS_MAX else None


def stage(entry: SharedEntry, writes: Sequence[Write]) -> Staged | Outcome:
    """Or the first failure. Due rows are deleted either way. New rows have no true version yet."""
    evaluation, leader = entry.evaluation, entry.leader
    found: dict[bytes, bytes | None] = {}
    latest: dict[bytes, bytes | None] = {}
    shown: dict[int, bytes] = {}
    size_bytes = history_bytes = 0
    for write in writes:
        position = write.position
        if position not in found:
            if found and evaluation.expired and entry.proposal.room.is_used_up:
                return _EXPIRING
            old = found[position] = latest[position] = evaluation.read(position)
        elif (old := latest[position]) and evaluation.is_due(old):  # It was given a past time.
            old = None
        outcome, new = evaluation.decide(write, old, entry.proposal.version + 1)
        if new and leader.triggers and write.kind != _CHECK:
            outcome = _checked(leader, RowChange(position, old, new), outcome)
        if outcome.status:
            return _of_write(outcome, write)
        history_bytes += len(old) if old else 0
        if write.kind != _CHECK:
            latest[position] = new
            size_bytes += len(new) - HEADER.size if new else 0
        if outcome.value:
            shown[write.ordinal] = outcome.value
        if size_bytes > TRANSACTION_BYTES_MAX:
            return _of_write(_TOO_LARGE, write)
        if history_bytes + size_bytes > TRANSACTION_HISTORY_BYTES_MAX:
            return _of_write(_TOO_MUCH_HISTORY, write)
    changes = {at: (old, latest[at]) for at, old in found.items() if latest[at] is not old}
    elements = _elements(leader, changes) if leader.triggers else 0
    if isinstance(elements, Outcome):
        return elements
    replaced_bytes = sum([len(old) for old, _ in changes.values() if old])
    cost = Cost(size_bytes, replaced_bytes + size_bytes, elements)
    return Staged(changes, shown, cost, _unique(leader, changes) if leader.triggers else ())


def _checked(leader: Leader, change: RowChange, outcome: Outcome) -> Outcome:
    try:
        for trigger in leader.triggers.values():
            trigger.check(change)
    except InvalidRequest as error:
        return invalid(error)
    return outcome


def _unique(
    leader: Leader, rows: dict[bytes, tuple[bytes | None, bytes | None]]
) -> list[UniqueChange]:
    return [
        (trigger.id, entry, position, is_gained)
        for trigger in leader.triggers.values()
        if trigger.is_unique
        for position, pair in rows.items()
        for entry, is_gained in trigger.fire(RowChange(position, *pair))
    ]


def _of_write(failure: Outcome, write: Write) -> Outcome:
    return replace(failure, detail=replace(failure.detail or Detail(), index=write.ordinal))


def _elements(
    leader: Leader, rows: dict[bytes, tuple[bytes | None, bytes | None]]
) -> int | Outcome:
    """How many are indexed, unless they or their entries are past a limit."""
    triggers, weight = leader.triggers.values(), 0
    changes = [RowChange(position, *pair) for position, pair in rows.items()]
    for change in changes:
        weight += sum([trigger.weigh(change) for trigger in triggers])
        if weight > TRANSACTION_ELEMENTS_MAX:
            return _TOO_MANY_ELEMENTS
    if weight + len(changes) * len(triggers) <= _FEW_ITEMS:
        return weight
    owed_bytes = sum(
        logged_bytes(key, change.position)
        for change in changes
        for trigger in triggers
        for key, _ in trigger.fire(change)
    )
    return _TOO_MANY_ENTRIES if owed_bytes > OWED_BYTES_MAX else weight


def owes_too_much(leader: Leader, writes: Sequence[Write]) -> bool:
    outbox, positions = leader.outbox, {write.position for write in writes}
    return (
        any(map(outbox.is_full_at, positions))
        or sum(map(outbox.bytes_at, positions)) > RELOGGED_BYTES_MAX
    )
