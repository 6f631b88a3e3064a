"""Updates, as they reach the primary of a global index's partition.

An entry accepts only a higher version. A removed one leaves a tombstone, as its note, to remember
that version until the watermark does.
"""

from contextlib import suppress

from shardkv_proto.indexes import stored_entry
from shardkv_proto.records import StorageId
from shardkv_proto.rows import version_of
from shardkv_server.core.context import Context
from shardkv_server.core.indexes.messages import Deliver, Receipt, Update
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.storage.entries import Effect
from shardkv_server.core.storage.store import Change, Damaged


def take_in(context: Context, replica: Replica | None, sender: StorageId, parcel: Deliver) -> None:
    def acknowledge(committed: bool) -> None:
        context.send(sender, Receipt(parcel.source, parcel.partition, parcel.parcel, committed))

    primary = replica.role if replica else None
    # Not `is_overloaded`: that counts writers, who may be waiting for this very parcel.
    if (
        replica
        and isinstance(primary, Primary)
        and primary.is_serving
        and not primary.blocker()
        and not context.store.is_backlogged
    ):
        with suppress(Damaged):
            # Logged even if it changes nothing, since that may rest on uncommitted entries.
            primary.log(_effect(primary, parcel.updates), {}, acknowledge)
            replica.load.writes.add(len(parcel.updates), context.clock.now())
            replica.load.samples.append(parcel.updates[0].entry)
            return
    acknowledge(False)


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
