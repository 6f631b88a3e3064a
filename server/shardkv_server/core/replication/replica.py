"""A partition on one node: its copy, and the role that the epoch gives it."""

from shardkv_proto.control import Petition
from shardkv_proto.records import Partition, StorageId
from shardkv_server.core.load import Load
from shardkv_server.core.replication.backup import Backup
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.lease import Grant
from shardkv_server.core.replication.messages import Append, Message, Release
from shardkv_server.core.replication.primary import Primary


class Replica:
    def __init__(self, copy: Copy, *, restarted: bool) -> None:
        self.copy = copy
        self.load = Load()
        self._grant = Grant()
        if restarted:  # It may have made a promise just before it stopped.
            self._grant.give(copy.progress.epoch, copy.context.clock.now())
        backup = Backup(copy, self._grant)
        self.role: Primary | Backup = backup
        self.on_record(copy.record)
        backup.greet()

    def on_record(self, record: Partition) -> None:
        copy = self.copy
        copy.record = record
        # A replica leads only under an epoch that is new to it. Before a restart it may have sent
        # entries that it then lost, and an index and epoch must never name two entries.
        if record.epoch > copy.progress.epoch:
            self._enter(record.epoch, leading=record.primary == copy.context.id and copy.is_whole)
        else:
            self.role.on_record()
        copy.wake()

    def receive(self, sender: StorageId, message: Message) -> None:
        if type(message) is Release:
            self._grant.release(message.epoch)
        else:
            if type(message) is Append and message.epoch > self.copy.progress.epoch:
                self._enter(message.epoch, leading=False)
            if message.epoch == self.copy.progress.epoch:
                self.role.receive(sender, message)
        self.copy.wake()

    def advance(self) -> Petition | None:
        if not self.copy.is_whole and isinstance(self.role, Primary):
            self.role.stop()
            self.role = Backup(self.copy, self._grant)
        return self.role.advance()

    def _enter(self, epoch: int, *, leading: bool) -> None:
        self.role.stop()
        self.copy.promise(epoch)
        self.role = Primary(self.copy, self._grant) if leading else Backup(self.copy, self._grant)
