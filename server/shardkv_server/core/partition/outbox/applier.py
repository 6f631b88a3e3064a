"""Updates, as they reach the primary of a global index's partition.

An entry accepts only a higher version. A removed one leaves a tombstone, as its note, to remember
that version until the watermark does.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from shardkv_proto.errors import InvalidRequest, Unavailable
from shardkv_proto.indexes import count_elements, stored_entry
from shardkv_proto.records import StorageId, Table
from shardkv_proto.rows import version_of
from shardkv_server.core.features.local_index.entries import STEP_ELEMENTS
from shardkv_server.core.features.rekey.shadow import Inheritance
from shardkv_server.core.partition.leader import Upkeep
from shardkv_server.core.partition.outbox.messages import Deliver, Receipt, Update
from shardkv_server.core.partition.outbox.queue import ENTRY_BYTES, Writer, note_growth
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.runtime import Context
from shardkv_server.core.storage.entries import Effect
from shardkv_server.core.storage.store import Change, Damaged


def take_in(context: Context, replica: Replica | None, sender: StorageId, parcel: Deliver) -> None:
    updates = parcel.updates  # Those that are taken.

    def acknowledge(committed: bool, problem: str = "") -> None:
        count = len(updates) if committed else 0
        context.send(
            sender, Receipt(parcel.source, parcel.partition, parcel.parcel, count, problem)
        )

    table = context.map.table_of(replica.copy.record) if replica else None
    upkeep = replica.upkeep() if replica else None  # First, since it may find damage.
    primary = replica.role if replica else None
    # `is_overloaded` alone counts writers, who may be waiting for this very parcel. A backlog alone
    # is usual under a bulk load, whose writers would then be let in ahead of every index.
    if (
        replica
        and table
        and table.index_of  # An heir that has become its table takes no more.
        and not (upkeep and upkeep.outbox.is_full())
        and isinstance(primary, Primary)
        and primary.is_serving
        and not primary.blocker()
        and not (context.store.is_backlogged and primary.is_overloaded)
    ):
        with suppress(Damaged, Unavailable):
            # Logged even if it changes nothing, since that may rest on uncommitted entries.
            if table.is_heir:
                updates = _fitting(primary, table, updates)
                _inherit(primary, upkeep, table, updates, acknowledge)
                return
            primary.log(_effect(primary, parcel.updates), {}, acknowledge)
            replica.load.writes.add(len(parcel.updates), context.clock.now())
            replica.load.samples.append(
                parcel.updates[replica.load.pick(len(parcel.updates))].entry
            )
            return
    acknowledge(False)


def _fitting(primary: Primary, heir: Table, updates: list[Update]) -> list[Update]:
    """The first updates that fit one entry, with the notes for the heir's own global indexes."""
    room, followers = ENTRY_BYTES, sum(index.scope == "global" for index in heir.indexes)
    elements = 0
    for count, update in enumerate(updates):
        if room <= 0 or elements >= STEP_ELEMENTS:
            return updates[:count]
        place, old = update.entry, primary.latest_row(update.entry)
        more = count_elements(heir.indexes, old) + count_elements(heir.indexes, update.row)
        elements += more
        # The old row is held in memory meanwhile, and that of a counter is logged again.
        room -= 2 * len(place) + len(update.row) + len(old or b"")
        if followers:
            owed = primary.latest_note(place) or b""
            room -= len(owed) + note_growth(place, 2 * followers + more)
    return updates


def _inherit(
    primary: Primary,
    upkeep: Upkeep | None,
    heir: Table,
    updates: list[Update],
    acknowledge: Callable[..., None],
) -> None:
    """The receipt waits for the heir's own global indexes, so they are right at the switch."""
    try:
        inheritance = Inheritance(primary, heir, updates)
    except InvalidRequest as error:
        acknowledge(False, str(error))
        return
    changes = inheritance.changes
    rows = [(place, new, len(old or b"")) for place, (old, new) in changes.items()]
    primary.version = max([primary.version, *(version_of(new or b"") for _, new, _ in rows)]) + 1
    notes: list[Change] = []
    done: Callable[[bool], None] = acknowledge
    if upkeep:
        places, writer = [u.entry for u in updates], Writer(done, partial(acknowledge, False))
        notes, done = upkeep.post(upkeep.stage(changes), places, writer)
    elements = sum(count_elements(heir.indexes, row) for pair in changes.values() for row in pair)
    primary.log(Effect(rows, notes=[*notes, *inheritance.marks.items()]), {}, done, elements)


def _effect(primary: Primary, updates: list[Update]) -> Effect:
    watermarks = primary.copy.context.watermarks
    rows: list[tuple[bytes, bytes | None, int]] = []
    notes: list[Change] = []
    newest = {update.entry: update for update in sorted(updates, key=lambda u: u.version)}
    for entry, update in newest.items():
        old = primary.latest_row(entry)
        tombstone = None if old else primary.latest_note(entry)
        seen = max(
            version_of(old or tombstone or b""), watermarks.at(update.index, update.position)
        )
        if update.version <= seen:
            continue
        stored = stored_entry(update.version, update.position)
        if update.present or old:
            rows.append((entry, stored if update.present else None, len(old or b"")))
        if tombstone or not update.present:
            notes.append((entry, None if update.present else stored))
    return Effect(rows, notes=notes)
