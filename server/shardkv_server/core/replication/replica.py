"""A partition on one node: its copy, and the role that the epoch gives it."""

from traceback import format_exception

from shardkv_proto.cluster.control import ControlRequest
from shardkv_proto.records import Partition, StorageId
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.follower import Follower
from shardkv_server.core.replication.lease import Grant
from shardkv_server.core.replication.messages import Append, Prepare, Release, ReplicaMessage
from shardkv_server.core.replication.primary import Primary


class Replica:
    def __init__(self, copy: Copy, *, restarted: bool) -> None:
        self.copy = copy
        self._grant = Grant()
        if restarted:  # It may have made a promise just before it stopped.
            self._grant.give(copy.progress.epoch, copy.runtime.clock.now())
        self.role: Primary | Follower = Follower(copy, self._grant)
        self.on_record(copy.record)
        self.greet()

    def greet(self) -> None:
        if isinstance(self.role, Follower) and self.copy.shared.is_registered:
            self.role.greet()

    def on_record(self, record: Partition) -> None:
        copy = self.copy
        copy.record = record
        # A replica leads only under an epoch that began after its node did. Before a restart it may
        # have sent entries that it then lost, and an index and epoch must never name two entries.
        if record.epoch > copy.progress.epoch:
            is_appointed = record.primary == copy.runtime.id and copy.shared.is_registered
            self._enter(record.epoch, leading=is_appointed and copy.is_complete)
        else:
            self.role.on_record()
        copy.wake()

    def receive(self, sender: StorageId, message: ReplicaMessage) -> None:
        if type(message) is Release:
            self._grant.release(message.epoch)
        else:
            if message.epoch > self.copy.progress.epoch and type(message) in (Prepare, Append):
                self._enter(message.epoch, leading=False)
            if message.epoch == self.copy.progress.epoch:
                self.role.receive(sender, message)
        self.copy.wake()

    def advance(self) -> ControlRequest | None:
        if not self.copy.is_complete and isinstance(self.role, Primary):
            self._step_down()
        return self.role.advance()

    def break_down(self, error: Exception) -> None:
        """What state it is in is anyone's guess, so the copy is made again."""
        self.copy.damage(f"it met something impossible ({type(error).__name__})")
        self.copy.runtime.effects.warnings.append("".join(format_exception(error)))
        self._step_down()

    def _step_down(self) -> None:
        self.role.stop()
        self.role = Follower(self.copy, self._grant)

    def _enter(self, epoch: int, *, leading: bool) -> None:
        self.role.stop()
        self.copy.promise(epoch)
        self.role = Primary(self.copy, self._grant) if leading else Follower(self.copy, self._grant)
