"""When a primary stops serving for a split or a merge.

The new partitions cannot begin until each node has stored them, after the checkpoint that is under
way. Under a load those two are long. So when the record says sealed, every replica makes one
short checkpoint after another, holding the load back, and the primary serves on until they are
short. This is safe because the controller acts only on the primary's word that it has stopped.
"""

from shardkv_server.core.replication.copy import Copy

GRACE_S = 0.25  # At most. The controller waits for a second.
LIGHT_BYTES = 2 << 20  # A checkpoint of this size is no reason to wait.


class Seal:
    def __init__(self, copy: Copy) -> None:
        self.is_closed = copy.record.sealed  # A new primary gives no grace.
        self._copy = copy
        self._closes_at: float | None = None

    def update(self) -> None:
        copy = self._copy
        if not copy.record.sealed:
            self.is_closed, self._closes_at = False, None
        elif not self.is_closed:
            now = copy.runtime.clock.now()
            self._closes_at = self._closes_at or now + GRACE_S
            self.is_closed = now >= self._closes_at or copy.store.checkpoint_bytes < LIGHT_BYTES
            if not self.is_closed:
                copy.store.keep_light()
                copy.store.after_checkpoint(copy.wake)


def keep_up(copy: Copy) -> None:
    """A follower's part, while its record says sealed."""
    if copy.store.checkpoint_bytes >= LIGHT_BYTES:
        copy.store.keep_light()
