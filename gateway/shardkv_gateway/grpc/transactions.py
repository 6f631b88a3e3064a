"""Transactions, each in one call. What their reads noted comes back to it in `read_tokens`."""

from shardkv.internal.connection import Connection
from shardkv.internal.indexes import settling
from shardkv.internal.requests import drafts
from shardkv.internal.retry import parse_name
from shardkv.internal.transactions.attempt import Attempt
from shardkv_gateway.grpc import requests
from shardkv_gateway.grpc.calls import Call
from shardkv_gateway.grpc.drafting import draft_all
from shardkv_gateway.grpc.expressions import check_count
from shardkv_gateway.grpc.read_tokens import add_token
from shardkv_gateway.grpc.writes import ReturnedRows
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import TRANSACTION_READS_MAX
from shardkv_proto.v1 import kv_pb2 as kv


class Transactions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def transact(self, call: Call, data: bytes) -> None:
        attempt = await self._attempt(call, data)
        if not all(self._connection.feed.map.layout(noted.layout) for noted, _ in attempt.notes()):
            await self._connection.catch_up()  # The server that it read at may have a newer map.
        reply = bytearray(kv.TransactReply(version=await attempt.commit()).SerializeToString())
        detail, rows = attempt.outcome and attempt.outcome.detail, ReturnedRows(call)
        for index, row in (detail.rows or {}).items() if detail else ():
            await rows.write((part := kv.TransactReply()).rows[index], row)
            reply += part.SerializeToString()
            del part
        del attempt, detail  # The caller may be slow to read.
        await call.send(bytes(reply))

    async def new_transaction_id(self, call: Call, data: bytes) -> None:
        attempt = await self._attempt(call, data)
        await self._connection.find_time()
        await call.send(kv.NewTransactionIdReply(request_id=str(attempt.new_name())))

    async def settle(self, call: Call, data: bytes) -> None:
        request_id = requests.decode(kv.SettleRequest, data).request_id
        home = parse_name(request_id).home
        if home and not self._connection.feed.map.table_with_id(home.table):
            await self._connection.catch_up()  # It may be new, and not dropped.
        version = await settling.settle(self._connection.dispatcher, request_id)
        await call.send(kv.SettleReply(committed=version is not None, version=version or 0))

    async def _attempt(self, call: Call, data: bytes) -> Attempt:
        writes, rest = requests.split_writes(data)
        if writes:
            await call.authorize("commits")
        drafted = await draft_all(call, self._connection, writes, takes_checks=True)
        if not self._connection.feed.map.cluster:
            await self._connection.catch_up()
        request = requests.decode(kv.TransactRequest, rest)
        attempt = Attempt(self._connection.dispatcher, drafts.name(request.request_id or None))
        attempt.returns_rows = request.return_rows
        check_count(request.read_tokens, TRANSACTION_READS_MAX, "the transaction", "read tokens")
        for token in request.read_tokens:
            add_token(attempt, token)
        for index, write in enumerate(drafted):
            try:
                if write.request_id or write.returns_old:
                    raise InvalidRequest(
                        "a write in a transaction has no `request_id` or `return_old` of its own"
                    )
                attempt.write(write.table, write.draft)
            except InvalidRequest as error:
                error.index = index
                raise
        return attempt
