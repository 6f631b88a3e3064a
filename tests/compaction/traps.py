"""Real nodes that die, or wait, at a chosen step of a compaction. Each runs `install` first."""

import inspect
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

KEPT_ROWS = 2_000
# Each is met just before that call.
STEPS = ["append", "follow", "check", "rename", "sync_directory", "reopen", "release", "delete"]


def install():
    from shardkv_server import compaction
    from shardkv_server.disk import draft
    from shardkv_server.disk.datafile import DataFile

    folder = Path(os.environ["TRAPS"])
    compaction.STEP_BYTES = 256 << 10  # So that a small file takes many steps.

    def meet(step):
        if (folder / f"die-{step}").exists():
            (folder / f"die-{step}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def trap(owner, step):
        real = getattr(owner, step)

        def call(*arguments):
            meet(step)
            return real(*arguments)

        assert inspect.isroutine(real)
        setattr(owner, step, call)

    owners = [*[draft.Draft] * 3, draft, compaction, DataFile, draft, draft]
    for owner, step in zip(owners, STEPS, strict=True):
        trap(owner, step)

    def sync(self, real=draft.Draft.sync):
        """It runs on a thread, and between checkpoints' turns."""
        while self.end > b"r" and (folder / "hold").exists():
            (folder / "held").touch()
            time.sleep(0.01)
        real(self)

    draft.Draft.sync = sync


class Traps:
    def __init__(self, folder):
        self.folder = folder

    def die_at(self, step):
        (self.folder / f"die-{step}").touch()

    @contextmanager
    def holding(self):
        """A compaction stops among the rows."""
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / "hold").touch()
        try:
            yield
        finally:
            (self.folder / "hold").unlink()

    def wait(self):
        from tests.waiting import wait_until

        wait_until((self.folder / "held").exists)


@contextmanager
def trapped_cluster(folder, nodes=1, **options):
    from shardkv_deploy import local
    from shardkv_deploy.testing import temporary_cluster

    hooks = Path(__file__).parents[1] / "fixtures/hooks"
    variables = {"PYTHONPATH": str(hooks), "FIXTURE_PROBE": __file__, "TRAPS": str(folder)}

    def spawn(command, log, real=local.spawn):
        with patch.dict(os.environ, variables if command[0] == "node" else {}):
            return real(command, log)

    with patch.object(local, "spawn", spawn), temporary_cluster(nodes, **options) as cluster:
        yield cluster, Traps(folder)


def waste(db, megabytes=6):
    rows = ({"id": n, "text": "x" * 100_000} for n in range(10 * megabytes))
    db.create_table("waste", hash="id:int", partitions=1).put_many(rows)
    assert db.verify("waste").ok
    db.drop_table("waste")


def fill(db):
    table = db.create_table("kept", hash="id:int", partitions=2)
    table.put_many({"id": n, "text": f"{n:500}"} for n in range(KEPT_ROWS))
    waste(db)
    return table
