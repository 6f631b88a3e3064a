"""The relays, between a server here and callers in processes of their own."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from shardkv_deploy.chaos.network import CLIENTS, Network
from shardkv_net.addresses import split_address

CALLER = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as connection:
    while byte := sys.stdin.buffer.read(1):
        connection.sendall(byte)
"""


class Site:
    def __init__(self, stack):
        self.stack, self.pids = stack, {}
        self.server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.server.settimeout(30)
        self.network = stack.enter_context(Network(lambda: self.pids))
        host, port = self.server.getsockname()
        self.front = split_address(self.network.relay("server", f"{host}:{port}"))

    def accept(self):
        return self.stack.enter_context(self.server.accept()[0])

    def caller(self, name):
        """Where to write what the caller should send, and where that should arrive."""
        command = [sys.executable, "-c", CALLER, *map(str, self.front)]
        child = self.stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        )
        self.pids[name] = child.pid
        return child.stdin, self.accept()


@pytest.fixture
def site():
    with ExitStack() as stack:
        yield Site(stack)


def received(connection):
    connection.settimeout(30)
    return connection.recv(1)


def is_silent(connection):
    connection.settimeout(0.3)
    try:
        connection.recv(1)
    except TimeoutError:
        return True
    return False


def test_a_cut_holds_back_one_process_until_it_heals(site):
    (to_a, from_a), (to_b, from_b) = site.caller("a"), site.caller("b")
    with site.network.cut(["a"], ["server"]):
        with site.network.cut(["server"], ["a"]):
            to_a.write(b"a")
            to_b.write(b"b")
            assert received(from_b) == b"b"
        assert is_silent(from_a)
    assert received(from_a) == b"a"


def test_a_one_way_cut_holds_back_replies_and_the_close(site):
    with socket.create_connection(site.front) as client:
        served = site.accept()
        with site.network.cut(["server"], [CLIENTS], one_way=True):
            client.sendall(b"?")
            assert received(served) == b"?"
            served.sendall(b"!")
            served.close()
            assert is_silent(client)
        assert [received(client), received(client)] == [b"!", b""]
