"""Questions for one process, with none of a client's routing or retries to hide its answer."""

import socket
import time
import weakref
from contextlib import closing
from itertools import count
from typing import TypeVar

from msgspec import Raw
from msgspec.msgpack import decode

from shardkv import Table
from shardkv_deploy.chaos.row_model import Found, Missing
from shardkv_net.addresses import split_address
from shardkv_net.credentials import MEMBER_NAME, PLAIN, Credentials
from shardkv_net.feed import MapUpdate
from shardkv_net.link import decode_reply
from shardkv_net.wire import KNOCK, frame
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.rows import fields_of, version_of
from shardkv_proto.errors import Unavailable, error_named
from shardkv_proto.operations import Status
from shardkv_proto.protocol import Service
from shardkv_proto.records import Node
from shardkv_proto.requests import Body, Gets, Greeting, Hello, Reply, Request

TIMEOUT_SECONDS = 1.0
MAP_SECONDS = 30.0

T = TypeVar("T")


def read_map(address: str, credentials: Credentials = PLAIN) -> ClusterMap:
    """The map as this process has it. During a cut, a new connection waits to be traced."""
    try:
        with closing(BareSession(address, MAP_SECONDS, credentials, Service.MAP)) as stream:
            whole = stream.receive(MapUpdate)
    except OSError:
        raise Unavailable(f"{address} sent no map") from None
    map = ClusterMap()
    map.apply(whole.revision, whole.records)
    return map


class BareSession:
    """A blocking session, or stream, that sends what it is told to. Raises `OSError`."""

    def __init__(
        self,
        address: str,
        seconds: float,
        credentials: Credentials = PLAIN,
        service: str = Service.SESSION,
    ) -> None:
        self.socket = socket.create_connection(split_address(address), seconds)
        self._unread = b""
        try:
            self.socket.sendall(KNOCK)
            if tls := credentials.calling:
                self.socket = tls.wrap_socket(self.socket, server_hostname=MEMBER_NAME)
            self.socket.sendall(frame(Hello(service, dict(credentials.metadata))))
            self.greeting = decode(self._frame(), type=Greeting)
        except OSError:
            self.close()
            raise

    def ask(self, request: Request) -> Reply:
        self.send(request)
        deadline = self._deadline()
        while True:
            id, reply = decode_reply(self._message(deadline))
            if id == request.id:
                return reply

    def send(self, message: object) -> None:
        self.socket.sendall(frame(message))

    def receive(self, type: type[T]) -> T:
        """A stream's next message. Raises the server's error too."""
        error_name, message = decode(self._message(self._deadline()), type=tuple[str, Raw])
        if error_name:
            raise error_named(error_name, decode(message))
        return decode(message, type=type)

    def close(self) -> None:
        self.socket.close()

    def _deadline(self) -> float:
        return time.monotonic() + (self.socket.timeout or 0)

    def _message(self, deadline: float) -> bytes:
        while time.monotonic() < deadline:  # The server's beats alone would never time out.
            if message := self._frame():
                return message
        raise TimeoutError

    def _frame(self) -> bytes:
        """A timeout may come in the midst of one, so what has arrived is kept."""
        while len(self._unread) < (end := 4 + int.from_bytes(self._unread[:4])):
            if not (piece := self.socket.recv(1 << 16)):
                raise ConnectionError("the server hung up")
            self._unread += piece
        message, self._unread = self._unread[4:end], self._unread[end:]
        return message


class Probe:
    """Asks one node, primary or not. Its connections are kept, so a cut finds them open."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._idle: list[BareSession] = []  # Each thread that asks takes one.
        weakref.finalize(self, _close_all, self._idle)
        self._ids = count(1)

    def read(self, table: Table, key: object) -> Found | Missing:
        """A linearizable read of a row's `value`."""
        reply = self.ask(table.record.layout, Gets([table.schema.position([key])]))
        if reply.status != Status.OK or reply.statuses[0] != Status.OK:
            raise Unavailable(f"refused: {reply.message or reply.values[0].decode()}")
        stored = reply.values[0]
        return Found(fields_of(stored)["value"], version_of(stored)) if stored else Missing()

    def ask(self, layout: int, body: Body) -> Reply:
        try:
            session = self._take_session()
        except OSError:
            raise Unavailable("no connection") from None
        try:
            reply = session.ask(Request(self.node.id, layout, body, next(self._ids)))
        except TimeoutError:
            self._idle.append(session)  # A frozen node is to find questions waiting when it wakes.
            raise Unavailable("no answer") from None
        except OSError:
            session.close()
            raise Unavailable("the connection was lost") from None
        self._idle.append(session)
        return reply

    def _take_session(self) -> BareSession:
        try:
            return self._idle.pop()
        except IndexError:
            return BareSession(self.node.address, TIMEOUT_SECONDS)


def _close_all(sessions: list[BareSession]) -> None:
    for session in sessions:
        session.close()
