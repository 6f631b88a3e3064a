"""Holds a change at one step, by keeping the controller's next write from ZooKeeper."""

import json
import re
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import msgspec

from shardkv_net.addresses import split_address
from shardkv_proto.records import Partition
from tests.waiting import wait_until

PARTITION = re.compile(r'"record":(?=\{"id":\d+,"layout")')


class Turnstile(ThreadingTCPServer):
    """A relay to one ZooKeeper server."""

    daemon_threads = True

    def __init__(self, zookeeper):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.hosts = f"127.0.0.1:{self.server_address[1]}"
        self.zookeeper = split_address(zookeeper)
        self._changed = threading.Condition()
        self._stops = None
        self._held = None
        self._losses = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.open()
        self.shutdown()
        self.server_close()

    def stop_at(self, stops):
        """Hold any write of a partition's record for which this is true, and let the rest by."""
        with self._changed:
            self._stops, self._held = stops, None
            self._changed.notify_all()

    def wait(self):
        wait_until(lambda: self._held)

    def open(self, *, losing=False):
        """Let the held write by, or lose it along with its connection."""
        with self._changed:
            self._losses += losing
            self.stop_at(None)

    def admits(self, request):
        text = request.decode("latin-1")
        partitions = [
            msgspec.convert(
                json.JSONDecoder().raw_decode(text, found.end())[0], Partition, str_keys=True
            )
            for found in PARTITION.finditer(text)
        ]
        with self._changed:
            losses = self._losses
            while self._stops and any(map(self._stops, partitions)):
                self._held = request
                self._changed.wait()
            return losses == self._losses


class _Relay(BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.zookeeper) as far, suppress(OSError):
            for end in (far, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.carry_replies, args=[far], daemon=True).start()
            with self.request.makefile("rb") as requests:
                while length := requests.read(4):
                    request = length + requests.read(int.from_bytes(length))
                    if not self.server.admits(request):
                        break
                    far.sendall(request)
            far.shutdown(socket.SHUT_RDWR)

    def carry_replies(self, far):
        with suppress(OSError):
            while data := far.recv(1 << 16):
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)
