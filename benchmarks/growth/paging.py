"""Making a process's files cold, and its disk slow. Both need root, and touch nothing else."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PROCESS_MADVISE, _MADV_PAGEOUT = 440, 21  # The same on x86-64 and ARM.
_STRETCH_BYTES = 1 << 30  # One call takes under 2 GiB.
_CGROUPS = Path("/sys/fs/cgroup")


def drop_pages(pid: int, file: Path) -> None:
    """From the page cache. Those that the process has mapped must first be taken from it."""
    syscall, size_bytes = ctypes.CDLL(None, use_errno=True).syscall, file.stat().st_size
    process = os.pidfd_open(pid)
    try:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if line.endswith(str(file.resolve())):
                start = int(line.partition("-")[0], 16)
                for at in range(0, size_bytes, _STRETCH_BYTES):
                    iovec = (ctypes.c_size_t * 2)(start + at, min(size_bytes - at, _STRETCH_BYTES))
                    count, flags = ctypes.c_size_t(1), 0
                    if syscall(_PROCESS_MADVISE, process, iovec, count, _MADV_PAGEOUT, flags) < 0:
                        raise OSError(errno := ctypes.get_errno(), os.strerror(errno))
    finally:
        os.close(process)
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read(pid: int) -> int:
    """From a disk, and not from the page cache."""
    return int(Path(f"/proc/{pid}/io").read_text().partition("read_bytes:")[2].split()[0])


def main_thread_faults(pid: int) -> int:
    """How often it has waited for a mapped page to be read."""
    return int(Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()[9])


@contextmanager
def slow_reads(pid: int, file: Path, per_second: int) -> Iterator[None]:
    """From the disk that has the file, in a cgroup of version 1 that is made for the process."""
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    parent = _CGROUPS / "blkio" / next((at for _, kind, at in lines if kind == "blkio"), "")[1:]
    (group := parent / f"shardkv-bench-{pid}").mkdir()
    try:
        device = file.stat().st_dev
        limit = f"{os.major(device)}:{os.minor(device)} {per_second}"
        (group / "blkio.throttle.read_iops_device").write_text(limit)
        (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        with suppress(ProcessLookupError):
            (parent / "cgroup.procs").write_text(str(pid))
        group.rmdir()
