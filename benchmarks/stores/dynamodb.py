"""shardkv's DynamoDB port and moto, through a client that does little but HTTP and JSON.

boto3 spends over a millisecond on a call, which would be all that a benchmark measured.
"""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count, islice
from typing import Any
from zlib import crc32

import msgspec
import psutil

from benchmarks.stores.servers import temporary_servers
from shardkv_deploy.bench.data import Row
from shardkv_deploy.bench.store import Store
from shardkv_deploy.processes import HOST
from shardkv_net.addresses import split_address
from shardkv_proto.errors import Error

_BATCH_ITEMS = 25
_BATCHES_AT_ONCE = 4
_HEAD = (
    b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-amz-json-1.0\r\n"
    # Neither server checks it, but moto tells the service by it.
    b"Authorization: AWS4-HMAC-SHA256 Credential=dummy/20240101/us-east-1/dynamodb/aws4_request, "
    b"SignedHeaders=host, Signature=0\r\n"
    b"X-Amz-Target: DynamoDB_20120810.%b\r\nContent-Length: %d\r\n\r\n%b"
)
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)").search
_CHECKSUM = re.compile(rb"\r\nx-amz-crc32: (\d+)").search
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    answer: asyncio.Future[tuple[bytes, bytes]] | None = None  # Its head and its body.
    _received = b""

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, found, body = self._received.partition(b"\r\n\r\n")
        if found and (length := _LENGTH(head := head.lower())) and len(body) >= int(length[1]):
            self._received = b""
            if self.answer and not self.answer.done():
                self.answer.set_result((head, body))

    def connection_lost(self, error: Exception | None) -> None:
        if self.answer and not self.answer.done():
            self.answer.set_exception(Error("the server hung up"))


class Client:
    """It keeps a connection for each call that is under way, if the server lets it."""

    def __init__(self, address: str) -> None:
        self._host, self._port = split_address(address)
        self._loop = asyncio.get_running_loop()
        self._idle: list[_Connection] = []

    async def call(self, operation: bytes, request: dict[str, Any]) -> Any:
        return await self.send(operation, _encode(request))

    async def send(self, operation: bytes, body: bytes) -> Any:
        while self._idle and self._idle[-1].transport.is_closing():  # The server has hung up.
            self._idle.pop()
        if self._idle:
            connection = self._idle.pop()
        else:
            made, connection = await self._loop.create_connection(
                _Connection, self._host, self._port
            )
            connection.transport = made
        connection.answer = self._loop.create_future()
        connection.transport.write(_HEAD % (operation, len(body), body))
        head, body = await connection.answer
        if b"\r\nconnection: close" in head:
            connection.transport.close()
        else:
            self._idle.append(connection)
        if not head.startswith(b"200", len(b"http/1.1 ")):
            raise Error(f"{operation.decode()} failed: {body[:300]!r}")
        if (checksum := _CHECKSUM(head)) and int(checksum[1]) != crc32(body):
            raise Error(f"the answer to {operation.decode()} has the wrong checksum")
        return _decode(body)


def _item(row: Row) -> dict[str, Any]:
    return {name: {"S": value} for name, value in row.items()}


def _row(item: dict[str, Any]) -> Row:
    return {name: value["S"] for name, value in item.items()}


class DynamoTable:
    def __init__(self, client: Client, name: str) -> None:
        self._call, self.name = client.call, name

    async def get(self, key: str) -> Any:
        request = {"TableName": self.name, "Key": {"key": {"S": key}}, "ConsistentRead": True}
        item = (await self._call(b"GetItem", request)).get("Item")
        return item and _row(item)

    async def get_many(self, keys: list[str]) -> list[Row | None]:
        items = [{"key": {"S": key}} for key in set(keys)]
        wanted = {self.name: {"Keys": items, "ConsistentRead": True}}
        answer = await self._call(b"BatchGetItem", {"RequestItems": wanted})
        found = {row["key"]: row for row in map(_row, answer["Responses"][self.name])}
        return [found.get(key) for key in keys]

    async def put(self, row: Row) -> None:
        await self._call(b"PutItem", {"TableName": self.name, "Item": _item(row)})

    async def put_many(self, rows: Iterable[Row]) -> None:
        puts = ({"PutRequest": {"Item": _item(row)}} for row in rows)

        async def writer() -> None:
            while batch := list(islice(puts, _BATCH_ITEMS)):
                left = {self.name: batch}
                while left:
                    answer = await self._call(b"BatchWriteItem", {"RequestItems": left})
                    left = answer["UnprocessedItems"]

        await asyncio.gather(*(writer() for _ in range(_BATCHES_AT_ONCE)))

    async def scan(self, start: str, end: str) -> Sequence[Row]:
        raise Error("a DynamoDB table is not in the order of its partition keys")


class DynamoStore(Store):
    scans = False

    def __init__(self, address: str, pids: list[int]) -> None:
        self.client = Client(address)
        self._pids = pids
        self._tables = count()

    async def create_table(self, ordered: bool) -> DynamoTable:
        """Returns once it is active."""
        name = f"bench_{next(self._tables)}"
        request = {
            "TableName": name,
            "AttributeDefinitions": [{"AttributeName": "key", "AttributeType": "S"}],
            "KeySchema": [{"AttributeName": "key", "KeyType": "HASH"}],
            "BillingMode": "PAY_PER_REQUEST",
        }
        described = (await self.client.call(b"CreateTable", request))["TableDescription"]
        while described["TableStatus"] != "ACTIVE":
            described = (await self.client.call(b"DescribeTable", {"TableName": name}))["Table"]
        return DynamoTable(self.client, name)

    def pids(self) -> list[int]:
        """With the process that a router starts for its port."""
        children = [child.pid for pid in self._pids for child in psutil.Process(pid).children()]
        return self._pids + children


@asynccontextmanager
async def start_moto() -> AsyncIterator[DynamoStore]:
    """Its one copy is in memory."""
    with temporary_servers() as servers:
        port = servers.ports.claim()
        servers.environment["AWS_EC2_METADATA_DISABLED"] = "true"
        servers.commands["moto"] = [sys.executable, "-m", "moto.server", f"-H{HOST}", f"-p{port}"]
        servers.start("moto")
        store = DynamoStore(f"{HOST}:{port}", servers.pids())
        await servers.until(lambda: store.client.call(b"ListTables", {}), OSError)
        yield store
