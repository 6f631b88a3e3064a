"""Adds time to every sync of this process and of all that it starts, whatever their language.

A seccomp filter makes the kernel hold each syncing system call, and a timekeeper process lets it go
after the delay. Other calls are not stopped, and syncs of different threads wait side by side.
It needs Linux 5.19, and no root.

A write to an O_DSYNC descriptor is a sync too, and LMDB ends each commit with one. A filter cannot
see a descriptor's flags, so it holds every `pwrite` shorter than a sector, and the timekeeper
looks. `check` fails if a server has such a descriptor that is not LMDB's.
"""

import ctypes
import fcntl
import os
import platform
import select
import struct
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from shardkv_proto.errors import Error

# For each machine: its audit code, and the numbers of seccomp, pwrite64 and the syncs, which are
# fsync, fdatasync, msync, sync_file_range, syncfs and sync.
_MACHINES = {
    "aarch64": (0xC00000B7, 277, 68, (82, 83, 227, 84, 267, 81)),
    "x86_64": (0xC000003E, 317, 18, (74, 75, 26, 277, 306, 162)),
}
_SECTOR_BYTES = 512

# From linux/filter.h, linux/prctl.h and linux/seccomp.h.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_CALL_AT, _MACHINE_AT, _THIRD_ARGUMENT_AT = 0, 4, 32
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE = 38, 1, 8, 32, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE = struct.Struct("QIIiIQ6Q")


class Held(Struct):
    syncs: int = 0
    synced_writes: int = 0
    seconds: float = 0.0


class SlowSyncs:
    """Holds for the calling thread and its later children, until this process ends."""

    def __init__(self, delay_s: float) -> None:
        listener = _install_filter()
        self._timekeeper = subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener), str(delay_s)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[listener],
            start_new_session=True,  # It must outlast the clean-up after Ctrl-C.
        )
        os.close(listener)

    def check(self, pids: Iterable[int]) -> Held:
        """What was held for these processes. Raises if they may have got round the delay."""
        assert self._timekeeper.stdin and self._timekeeper.stdout
        self._timekeeper.stdin.write(b"?")
        by_pid = msgspec.json.decode(self._timekeeper.stdout.readline(), type=dict[int, Held])
        total = Held()
        for pid in pids:
            for link in Path(f"/proc/{pid}/fd").iterdir():
                if _writes_through(pid, int(link.name)) and link.readlink().suffix != ".mdb":
                    raise Error(f"writes to {link.readlink()} are synced without the delay")
            held = by_pid.get(pid, Held())
            total.syncs += held.syncs
            total.synced_writes += held.synced_writes
            total.seconds += held.seconds
        if not total.syncs:
            raise Error("no sync of this store was delayed, so its figures would be unfair")
        return total


def _install_filter() -> int:
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        raise Error("syncs can be slowed only on Linux, on x86-64 or arm64")
    machine, seccomp, pwrite, syncs = _MACHINES[platform.machine()]
    program = [  # Each is: operation, steps to skip if true and if false, operand.
        (_LOAD, 0, 0, _MACHINE_AT),
        (_IF_EQUAL, 0, len(syncs) + 5, machine),
        (_LOAD, 0, 0, _CALL_AT),
        *((_IF_EQUAL, len(syncs) - n + 2, 0, call) for n, call in enumerate(syncs)),
        (_IF_EQUAL, 0, 3, pwrite),
        (_LOAD, 0, 0, _THIRD_ARGUMENT_AT),
        (_IF_AT_LEAST, 1, 0, _SECTOR_BYTES),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    listener: int = libc.syscall(seccomp, _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, header)
    if listener < 0:
        raise Error(f"this kernel cannot slow syncs: {os.strerror(ctypes.get_errno())}")
    return listener


def _field(path: str, name: str) -> str:
    """From a file of /proc, or "0" if its subject has gone."""
    with suppress(OSError):
        return Path(path).read_text().partition(f"{name}:")[2].split()[0]
    return "0"


def _writes_through(pid: int, descriptor: int) -> bool:
    return bool(int(_field(f"/proc/{pid}/fdinfo/{descriptor}", "flags"), 8) & os.O_DSYNC)


def _keep_time(listener: int, delay_s: float) -> None:
    """Answers each byte of input with the totals, and ends when the input does."""
    with suppress(PermissionError):  # On busy cores, waiting for one would lengthen the delay.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    pwrite = _MACHINES[platform.machine()][2]
    totals: defaultdict[int, Held] = defaultdict(Held)
    by_thread: dict[int, Held] = {}
    waiting: deque[tuple[float, int, Held]] = deque()

    def release(ticket: int) -> None:
        with suppress(FileNotFoundError):  # The caller was killed.
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", ticket, 0, 0, _CONTINUE))

    while True:
        timeout = max(0, waiting[0][0] + delay_s - time.monotonic()) if waiting else None
        ready, _, _ = select.select([listener, 0], [], [], timeout)
        now = time.monotonic()
        while waiting and waiting[0][0] + delay_s <= now:
            since, ticket, held = waiting.popleft()
            held.seconds += now - since
            release(ticket)
        if 0 in ready:
            if not os.read(0, 1):
                return
            print(msgspec.json.encode(totals).decode(), flush=True)
        if listener in ready:
            try:
                notice = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTICE.size))
            except FileNotFoundError:
                continue
            ticket, thread, _, call, _, _, descriptor, *_ = _NOTICE.unpack(notice)
            if call == pwrite and not _writes_through(thread, descriptor):
                release(ticket)
                continue
            if thread not in by_thread:
                by_thread[thread] = totals[int(_field(f"/proc/{thread}/status", "Tgid"))]
            held = by_thread[thread]
            held.syncs += call != pwrite
            held.synced_writes += call == pwrite
            waiting.append((now, ticket, held))


if __name__ == "__main__":
    _keep_time(int(sys.argv[1]), float(sys.argv[2]))
