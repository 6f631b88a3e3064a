"""Puts, updates and deletes: alone, in batches and by range."""

import asyncio
import secrets
from collections import defaultdict

from msgspec.structs import replace

from shardkv.internal.connection import Connection
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import unwrap
from shardkv.internal.requests.runtime import side_by_side
from shardkv.internal.scans import deletion
from shardkv.internal.scans.plan import ScanPlan
from shardkv.values import Row, row_of
from shardkv_gateway.grpc import requests
from shardkv_gateway.grpc.calls import Call
from shardkv_gateway.grpc.drafting import Drafted, WriteRequest, draft, draft_all, draft_each
from shardkv_gateway.grpc.statuses import failure_of
from shardkv_gateway.grpc.values import omit_row, rough_size, write_row
from shardkv_gateway.recorder import Recorder
from shardkv_proto.auditing import deletion_event, ended
from shardkv_proto.encoding.rows import expiry_of, version_of
from shardkv_proto.errors import (
    ConditionFailed,
    Denied,
    Error,
    InvalidRequest,
    OutcomeUnknown,
    Unavailable,
)
from shardkv_proto.operations import Kind, Outcome
from shardkv_proto.records import Table
from shardkv_proto.v1 import kv_pb2 as kv

ROWS_BYTES_MAX = 3 << 20  # In one reply. That leaves room for a `Failure` for every write.

_NOT_SENT = "it was not sent, since an earlier write to this row could not be completed"


class ReturnedRows:
    """The rows that one reply returns, for as long as it has room."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._left_bytes = ROWS_BYTES_MAX

    async def write(self, message: kv.Row, row: Row | bytes) -> None:
        """A stored row or a decoded one. One with no room is dropped without waiting."""
        if isinstance(row, bytes):
            size_bytes, header = len(row), (version_of(row), expiry_of(row))
        else:
            size_bytes, header = rough_size(row), (row.version, row.expiry_ms)
        if self._take(size_bytes):
            await self._call.give_way(size_bytes)
            write_row(message, row_of(row) if isinstance(row, bytes) else row)
            if self._take(max(message.ByteSize() - size_bytes, 0)):
                return
        omit_row(message, *header)

    def _take(self, size_bytes: int) -> bool:
        if has_room := size_bytes <= self._left_bytes and self._call.keep(size_bytes):
            self._left_bytes -= size_bytes
        return has_room


class Writes:
    def __init__(self, connection: Connection, recorder: Recorder) -> None:
        self._recorder = recorder
        self._connection = connection
        self._dispatcher = connection.dispatcher

    async def put(self, call: Call, data: bytes) -> None:
        write = await self._draft(call, kv.PutRequest, data)
        outcome = unwrap(await self._send(write))
        reply = kv.PutReply(version=outcome.version)
        if old := _returned(write, outcome):
            await ReturnedRows(call).write(reply.old_row, old)
        encoded = reply.SerializeToString()
        del reply, outcome, old  # The caller may be slow to read.
        await call.send(encoded)

    async def update(self, call: Call, data: bytes) -> None:
        outcome = unwrap(await self._send(await self._draft(call, kv.UpdateRequest, data)))
        reply = kv.UpdateReply(version=outcome.version)
        await ReturnedRows(call).write(reply.row, outcome.value)
        encoded = reply.SerializeToString()
        del reply, outcome
        await call.send(encoded)

    async def delete(self, call: Call, data: bytes) -> None:
        write = await self._draft(call, kv.DeleteRequest, data)
        if write.returns_old:
            raise InvalidRequest("Delete returns nothing: for return_old, send it in WriteMany")
        unwrap(await self._send(write))
        await call.send(b"")

    async def write_many(self, call: Call, data: bytes) -> None:
        rows, outcomes = ReturnedRows(call), list[bytes]()
        by_row: dict[tuple[int, bytes], list[tuple[int, Drafted]]] = defaultdict(list)
        async for write in draft_each(call, self._connection, requests.split_writes(data)[0]):
            if isinstance(write, Error):
                outcomes.append(await _encode_failure(rows, write))
            else:
                by_row[write.table.id, write.draft[0]].append((len(outcomes), write))
                outcomes.append(b"")
        queues = iter(by_row.values())

        async def write_one_row() -> None:
            """One at a time, since retries could otherwise reorder them."""
            is_stuck = False
            for index, write in next(queues):
                result = Unavailable(_NOT_SENT) if is_stuck else await self._send(write)
                is_stuck = isinstance(result, Unavailable | OutcomeUnknown)
                outcomes[index] = await _encode_outcome(rows, write, result)
                del result

        if by_row:
            await side_by_side(self._dispatcher.network.loop, write_one_row, len(by_row))
        await call.send(b"".join(outcomes))

    async def delete_range(self, call: Call, data: bytes) -> None:
        caller = replace(call.caller, id=secrets.token_hex(8))
        try:
            await call.authorize("writes")
            table = await self._table(call, data)
        except Denied:
            await self._recorder.deny(deletion_event(caller, requests.table_name(data), False))
            raise
        plan = _plan_erasure(table, requests.decode(kv.DeleteRangeRequest, data))
        event = deletion_event(caller, table.name, bool(plan.where))
        await self._recorder.begin_within(event, self._dispatcher.network.timeout)
        deleted = await deletion.erase(self._dispatcher, plan)
        await self._recorder.end(ended(event, deleted, plan.is_whole))
        await call.send(kv.DeleteRangeReply(deleted=deleted))

    async def new_request_ids(self, call: Call, data: bytes) -> None:
        writes = await draft_all(call, self._connection, requests.split_writes(data)[0])
        await self._connection.find_time()
        reply = kv.NewRequestIdsReply()
        for write in writes:
            await call.give_way(len(write.draft[2]))
            reply.request_ids.append(str(self._dispatcher.new_name(write.table, write.draft)))
        await call.send(reply)

    async def _table(self, call: Call, data: bytes) -> Table:
        table = await self._connection.table(requests.table_name(data))
        await call.give_way(len(data))
        return table

    async def _draft(self, call: Call, kind: type[WriteRequest], data: bytes) -> Drafted:
        table = await self._table(call, data)
        return draft(table, requests.decode(kind, data))

    async def _send(self, write: Drafted) -> Outcome | Error:
        try:
            name = drafts.name(write.request_id or None)
        except InvalidRequest as error:
            return error
        result: asyncio.Future[Outcome | Error] = asyncio.Future()
        self._dispatcher.write(write.table, write.draft, name, result)
        return await result


def _returned(write: Drafted, outcome: Outcome) -> bytes:
    """The stored row that a write returns, if any."""
    if write.draft[1] == Kind.UPDATE:
        return outcome.value
    return outcome.detail.old if write.returns_old and outcome.detail else b""


async def _encode_outcome(rows: ReturnedRows, write: Drafted, result: Outcome | Error) -> bytes:
    if isinstance(result, Error):
        return await _encode_failure(rows, result)
    reply = kv.WriteManyReply()
    outcome = reply.outcomes.add(version=result.version)
    if row := _returned(write, result):
        await rows.write(outcome.row, row)
    return reply.SerializeToString()


async def _encode_failure(rows: ReturnedRows, error: Error) -> bytes:
    reply = kv.WriteManyReply()
    failure = reply.outcomes.add(failure=failure_of(error)).failure
    if isinstance(error, ConditionFailed) and error.row is not None:
        await rows.write(failure.row, error.row)
    return reply.SerializeToString()


def _plan_erasure(table: Table, request: kv.DeleteRangeRequest) -> ScanPlan:
    options, given = requests.range_of(request), {field.name for field, _ in request.ListFields()}
    for bound in requests.BOUNDS:
        if bound in given and options.get(bound) is None:  # Most likely a value that was never set.
            raise InvalidRequest(f"`{bound}` is null, which bounds nothing: leave it out if so")
    return deletion.plan_erasure(table, options, request.everything)
