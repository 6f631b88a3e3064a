"""Telling, at a start, that the data file crashed the last run.

A damaged page can make LMDB end the process by a signal. `faulthandler` then writes where the
thread was, which tells that from a crash elsewhere. SIGKILL and a power cut write nothing.
"""

import faulthandler
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LATEST, EARLIER = "crash.txt", "crash.earlier.txt"
APART_S_MAX = 24 * 3600  # Two crashes further apart are strays.

# The signal, and an innermost frame in a module that calls LMDB.
_IN_LMDB = re.compile(
    r"Fatal Python error: (.+)\n\n.+\n"
    r'  File ".*/(?:shardkv_server/disk/(?:datafile|identity)|shardkv_proto/files/lmdbfile)\.py"'
)

log = logging.getLogger(__name__)


def review(path: Path) -> str:
    """Look at how the last run ended. Returns why the data file is beyond use, if it is."""
    latest, earlier = path / LATEST, path / EARLIER
    try:
        report = latest.read_text(errors="replace")
    except OSError:
        return ""
    if report:
        log.error("the last run crashed: %s", report.partition("\nExtension modules")[0].strip())
    if not (found := _IN_LMDB.match(report)):
        return ""
    if earlier.exists() and abs(latest.stat().st_mtime - earlier.stat().st_mtime) < APART_S_MAX:
        return f"it has crashed the node twice inside LMDB ({found[1]})"
    latest.replace(earlier)
    return ""


def forget(path: Path) -> None:
    (path / EARLIER).unlink(missing_ok=True)


@contextmanager
def watching(path: Path) -> Iterator[None]:
    """Takes over the whole process's `faulthandler`."""
    with (path / LATEST).open("wb") as report:
        faulthandler.enable(report, all_threads=False)
        try:
            yield
        finally:
            faulthandler.disable()
            (path / LATEST).unlink(missing_ok=True)
