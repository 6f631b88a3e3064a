"""Telling a damaged data file from a failing disk, when checkpoints keep failing.

A page with a wrong header can make LMDB attempt an absurd write, which it reports as an I/O error.
Only a check of the whole file's structure shows that. It is slow, so a process of its own runs it
while the retries go on.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from shardkv_server.disk.environment import Unreadable

FAILURES_MIN = 5  # In a row, before the file is suspected.
_FULL_BYTES = 1 << 20
_FLAWED = 3
_PROGRAM = f"import sys, lmdb.verify; sys.exit({_FLAWED} if lmdb.verify.verify(sys.argv[1]) else 0)"


def is_disk_full(path: Path) -> bool:
    """A write that is cut short by a full disk is reported as an I/O error."""
    return shutil.disk_usage(path).free < _FULL_BYTES


class Examination:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._failures = 0
        self._process: subprocess.Popen[bytes] | None = None

    def on_failure(self) -> None:
        """Raises `Unreadable` once the file has been found to be at fault."""
        self._failures += not is_disk_full(self._folder)
        if self._process is None and self._failures >= FAILURES_MIN:
            command = [sys.executable, "-P", "-c", _PROGRAM, str(self._folder)]
            self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        if self._process and self._process.poll() == _FLAWED:
            raise Unreadable("it cannot be written, and its structure is damaged")

    def end(self) -> None:
        self._failures = 0
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
