"""Network namespaces, joined by a switch that delays the packets between them.

The switch is a process that passes packets between TUN devices, so it needs nothing of the kernel
such as netem, and TCP still meets a real round trip. Its user must be in a namespace of its own.
"""

import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_double
from typing import IO

NEAR = 1  # The host that the user is. It is no distance from any other.
_PACKET_BYTES = 65_535
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_TARGET_AT = 19  # The last byte of an IPv4 packet's destination.


def address_of(host: int) -> str:
    return f"10.0.0.{host}"


class Switch:
    def __init__(self, hosts: int) -> None:
        self.round_trip_s = multiprocessing.RawValue(c_double, 0.0)
        self._devices = {host: _open_device(host) for host in range(NEAR, hosts + 1)}
        _configure(NEAR, os.getpid())
        forking = multiprocessing.get_context("fork")
        forking.Process(target=self._forward, daemon=True).start()

    @contextmanager
    def running(self, host: int, command: Sequence[str], log: IO[bytes]) -> Iterator[None]:
        """Run a program in a new namespace, at that host's address."""
        held = ["unshare", "--net", "sh", "-c", 'echo; read go; exec "$@" >&2', "-", *command]
        pipe = subprocess.PIPE
        with subprocess.Popen(held, stdin=pipe, stdout=pipe, stderr=log) as process:
            try:
                assert process.stdin and process.stdout
                process.stdout.readline()
                subprocess.run(f"ip link set tun{host} netns {process.pid}".split(), check=True)
                _configure(host, process.pid)
                process.stdin.close()
                yield
            finally:
                process.kill()

    def _forward(self) -> None:
        hosts = {device: host for host, device in self._devices.items()}
        delayed: deque[tuple[float, int, bytes]] = deque()
        while True:
            wait_s = max(delayed[0][0] - time.monotonic(), 0) if delayed else None
            for device in select.select(hosts, [], [], wait_s)[0]:
                try:
                    packet = os.read(device, _PACKET_BYTES)
                except OSError:  # Its namespace has ended.
                    del hosts[device]
                    continue
                if NEAR in (hosts[device], target := packet[_TARGET_AT]):
                    self._deliver(target, packet)
                else:
                    delayed.append((time.monotonic() + self.round_trip_s.value / 2, target, packet))
            while delayed and delayed[0][0] <= time.monotonic():
                self._deliver(*delayed.popleft()[1:])

    def _deliver(self, host: int, packet: bytes) -> None:
        with suppress(KeyError, OSError):  # Nobody is there.
            os.write(self._devices[host], packet)


def _open_device(host: int) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"tun%d" % host, _IFF_TUN | _IFF_NO_PI))
    return device


def _configure(host: int, pid: int) -> None:
    steps = [
        "link set lo up",
        f"address add {address_of(host)}/24 dev tun{host}",
        f"link set tun{host} up mtu {_PACKET_BYTES}",
    ]
    command = ["nsenter", "--target", str(pid), "--net", "ip", "-batch", "-"]
    subprocess.run(command, input="\n".join(steps), text=True, check=True)
