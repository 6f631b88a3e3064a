"""A partition on one node: its copy, and the role that the epoch gives it."""

from contextlib import suppress
from traceback import format_exception

from shardkv_proto.control import Petition
from shardkv_proto.records import Partition, StorageId
from shardkv_server.core.partition.leader import Upkeep
from shardkv_server.core.partition.load import Load
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.follower import Backup
from shardkv_server.core.replication.lease import Grant
from shardkv_server.core.replication.messages import Append, Prepare, Release, ReplicaMessage
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.storage.store import Damaged


class Replica:
    def __init__(self, copy: Copy, *, restarted: bool) -> None:
        self.copy = copy
        self.load = Load()
        self._grant = Grant()
        self._upkeep: Upkeep | None = None
        self._may_need_upkeep = False
        self._table_changes_unstored = 0
        if restarted:  # It may have made a promise just before it stopped.
            self._grant.give(copy.progress.epoch, copy.context.clock.now())
        self.role: Primary | Backup = Backup(copy, self._grant)
        self.on_record(copy.record)
        self.greet()

    def greet(self) -> None:
        if isinstance(self.role, Backup) and self.copy.context.is_registered:
            self.role.greet()

    def on_record(self, record: Partition) -> None:
        copy = self.copy
        copy.record = record
        # A replica leads only under an epoch that began after its node did. Before a restart it may
        # have sent entries that it then lost, and an index and epoch must never name two entries.
        if record.epoch > copy.progress.epoch:
            is_appointed = record.primary == copy.context.id and copy.context.is_registered
            self._enter(record.epoch, leading=is_appointed and copy.is_whole)
        else:
            self.role.on_record()
        copy.wake()

    def on_table(self) -> None:
        """The table's record has changed, and perhaps its indexes."""
        table = self.copy.context.map.table_of(self.copy.record)
        heirs = [table.heir.layout] if table and table.heir else []
        # Lost metadata is rebuilt from stored maps, so no write may rest on one that is not stored.
        self._table_changes_unstored += 1
        self.copy.context.store.after_checkpoint(self._on_table_stored)
        self.copy.forget_indexes_except(
            [*(i.id for i in table.live_indexes), *heirs] if table else []
        )
        if isinstance(self.role, Primary):
            self.role.on_table()
        if self._upkeep:
            self._upkeep.on_table()
        else:
            self._may_need_upkeep = isinstance(self.role, Primary)
        self.copy.wake()

    def _on_table_stored(self) -> None:
        self._table_changes_unstored -= 1

    def upkeep(self) -> Upkeep | None:
        """There is one once a primary has taken over, if its table has indexes or is owed any."""
        role, copy = self.role, self.copy
        if self._may_need_upkeep and isinstance(role, Primary) and role.has_taken_over:
            self._may_need_upkeep = False
            table = copy.context.map.table_of(copy.record)
            with suppress(Damaged):
                is_owing = table and (table.indexes or table.heir)
                if table and not table.is_index and (is_owing or any(copy.all_notes())):
                    self._upkeep = Upkeep(role)
        return self._upkeep

    def write_refusal(self) -> str:
        """Why nothing may be logged here for a client now, if that is so."""
        primary = self.role
        if self._may_need_upkeep:
            self.upkeep()  # It may find damage.
        if not isinstance(primary, Primary) or not primary.is_serving:
            return "has no primary that is ready"
        if self._table_changes_unstored:
            return "is storing a change to its table"
        return "is overloaded" if primary.is_overloaded else primary.blocker()

    def receive(self, sender: StorageId, message: ReplicaMessage) -> None:
        if type(message) is Release:
            self._grant.release(message.epoch)
        else:
            if message.epoch > self.copy.progress.epoch and type(message) in (Prepare, Append):
                self._enter(message.epoch, leading=False)
            if message.epoch == self.copy.progress.epoch:
                self.role.receive(sender, message)
        self.copy.wake()

    def advance(self) -> Petition | None:
        if not self.copy.is_whole and isinstance(self.role, Primary):
            self._step_down()
        petition = self.role.advance()
        upkeep = self.upkeep() if self._may_need_upkeep else self._upkeep
        built = upkeep.advance() if upkeep else None
        return petition or built

    def tick(self) -> bool:
        """Returns whether there is still something to wait for."""
        return self.role.tick() | (self._upkeep is not None and self._upkeep.tick())

    def stop(self) -> None:
        """End the role."""
        self.role.stop()
        if self._upkeep:
            self._upkeep.stop()
        self._upkeep, self._may_need_upkeep = None, False

    def break_down(self, error: Exception) -> None:
        """What state it is in is anyone's guess, so the copy is made again."""
        self.copy.damage(f"it met something impossible ({type(error).__name__})")
        self.copy.context.effects.warnings.append("".join(format_exception(error)))
        self._step_down()

    def _step_down(self) -> None:
        self.stop()
        self.role = Backup(self.copy, self._grant)

    def _enter(self, epoch: int, *, leading: bool) -> None:
        self.stop()
        self._may_need_upkeep = leading
        self.copy.promise(epoch)
        if leading:
            self.copy.context.local_indexes.schedule.rewind(self.copy.prefix)
        self.role = Primary(self.copy, self._grant) if leading else Backup(self.copy, self._grant)
