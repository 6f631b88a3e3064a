"""One call: who may make it, the room that it takes, and its answer or error."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable
from itertools import count
from time import perf_counter
from typing import cast

import msgspec
from aiohttp import web

from shardkv.internal.requests.tracing import CALLER
from shardkv_gateway.budget import OVERLOADED
from shardkv_gateway.dynamodb.account import HOST
from shardkv_gateway.dynamodb.api import OPERATIONS, Api
from shardkv_gateway.dynamodb.errors import ApiError, malformed
from shardkv_gateway.dynamodb.port.answers import Answer
from shardkv_gateway.dynamodb.port.child import Counts
from shardkv_gateway.dynamodb.port.commands import ADDRESS, TOKEN
from shardkv_gateway.dynamodb.port.connections import HELD_BYTES_MAX, PIECE_BYTES, Caller
from shardkv_gateway.dynamodb.port.signatures import Signatures
from shardkv_gateway.origins import FOREIGN, Origins, is_foreign
from shardkv_gateway.recorder import Recorder
from shardkv_proto.auditing import in_words, new_event
from shardkv_proto.cluster import audit
from shardkv_proto.errors import UNDECODABLE, Denied

log = logging.getLogger(__name__)

BODY_BYTES_MAX = 16 << 20

_SERVICES = ("DynamoDB_20120810", "DynamoDBStreams_20120810")
_CHANGE_TABLES = {name for name, operation in OPERATIONS.items() if operation.role == "admin"}

# A call holds room for its body once that is decoded, and for the rows that it may read.
_DECODED_TIMES = 8
_ROWS_BYTES = 128 << 10
_MANY_ROWS_BYTES = {
    **dict.fromkeys(("Query", "Scan", "GetRecords"), 1 << 20),
    **dict.fromkeys(("BatchGetItem", "TransactGetItems"), 4 << 20),
}
_ROOM_BYTES_MAX = HELD_BYTES_MAX * 3 // 8  # So the largest calls run one at a time.


class _OfTable(msgspec.Struct):
    TableName: str | None = None


class Handler:
    def __init__(
        self,
        api: Api,
        guard: Signatures | Origins,
        counts: Counts,
        recorder: Recorder | None = None,
    ) -> None:
        self._api, self._guard, self._counts, self._recorder = api, guard, counts, recorder
        self._id_prefix, self._ids = secrets.token_hex(20).upper().encode(), count()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        began, caller = perf_counter(), cast(Caller, request.protocol)
        request_id = b"%b%012X" % (self._id_prefix, next(self._ids))
        service, _, name = request.headers.get("X-Amz-Target", "").partition(".")
        name = name if service in _SERVICES else ""
        try:
            status, outcome, answer = 200, "ok", await self._call(caller, request, name)
        except ApiError as error:
            status, outcome, answer = error.status, error.kind, _envelope(error)
        except asyncio.CancelledError:  # Its caller has hung up.
            self._count(name, "abandoned", began)
            raise
        except (ConnectionError, web.RequestPayloadError):
            raise ConnectionResetError from None
        except Exception:
            log.exception("request %s met a fault", request_id.decode())
            fault = ApiError("InternalServerError", "a fault in shardkv: see the router's log", 500)
            status, outcome, answer = fault.status, fault.kind, _envelope(fault)
        self._count(name, outcome, began)
        return Answer(status, request_id, answer)

    def _count(self, name: str, outcome: str, began: float) -> None:
        self._counts.add(name if name in OPERATIONS else "other", outcome, perf_counter() - began)

    async def _call(self, caller: Caller, request: web.BaseRequest, name: str) -> bytes:
        guard, account = self._guard, caller.account
        if isinstance(guard, Signatures):
            claim = await guard.claim(request)
        elif not guard.names_us(request):
            raise _denied("that is not this server's name: see --dynamodb-advertise", 403)
        elif is_foreign(request):
            raise _denied(FOREIGN, 403)
        if request.method != "POST" or not name:
            problem = f"a call is a POST, with X-Amz-Target: {_SERVICES[0]}.OPERATION"
            raise ApiError("UnknownOperationException", problem)
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise malformed("A compressed body is not supported")
        size_bytes = request.content_length
        if size_bytes is None:  # It comes in chunks.
            size_bytes = BODY_BYTES_MAX
        _check_size(size_bytes)
        room_bytes = _DECODED_TIMES * size_bytes + _MANY_ROWS_BYTES.get(name, _ROWS_BYTES)
        room_bytes = min(room_bytes, _ROOM_BYTES_MAX)
        account.is_held_up = True
        try:
            # A body that is still on its way must leave room for calls that have come whole.
            content = request.content
            has_room = content.is_eof() and account.take(room_bytes)
            if not (has_room or await account.wait_to_take(room_bytes)):
                room_bytes = 0
                raise ApiError("ThrottlingException", OVERLOADED)
            body = content.read_nowait() if content.is_eof() else await _read(caller, request)
            token = None
            if isinstance(guard, Signatures):
                token = guard.verify(claim, request, body)
                TOKEN.set(token.name)
            ADDRESS.set(request.remote or "")
            CALLER.set(token.name if token else ADDRESS.get())
            if name == "DescribeEndpoints":
                HOST.set(request.host)
            answer = self._api.call(name, body, token)
            if name in _CHANGE_TABLES:
                return await _to_its_end(self._noting_denial(answer, name, body))
            return await answer
        finally:
            account.is_held_up = False
            account.release(room_bytes)

    async def _noting_denial(self, answer: Awaitable[bytes], name: str, body: bytes) -> bytes:
        """What is allowed reaches the audit trail as the commands that it is made of."""
        try:
            return await answer
        except ApiError as error:
            if self._recorder and isinstance(error.__cause__, Denied):
                caller = audit.Caller(CALLER.get(), ADDRESS.get(), secrets.token_hex(8))
                await self._recorder.deny(new_event(caller, in_words(name), _table_in(body), {}))
            raise


def _table_in(body: bytes) -> str | None:
    try:
        table = msgspec.json.decode(body, type=_OfTable).TableName
    except UNDECODABLE:
        return None
    return table and table.rpartition("/")[2]  # It may be an ARN.


async def _to_its_end(call: Awaitable[bytes]) -> bytes:
    """For one of several steps, which must not stop half-way because its caller has left."""
    task = asyncio.ensure_future(call)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def _read(caller: Caller, request: web.BaseRequest) -> bytes:
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    pieces, size_bytes = [], 0
    with caller.awaited(PIECE_BYTES):
        async for piece in request.content.iter_any():
            _check_size(size_bytes := size_bytes + len(piece))
            pieces.append(piece)
    return b"".join(pieces)


def _check_size(size_bytes: int) -> None:
    if size_bytes > BODY_BYTES_MAX:
        raise ApiError("ValidationException", f"Request size exceeded {BODY_BYTES_MAX} bytes", 413)


def _denied(message: str, status: int = 400) -> ApiError:
    return ApiError("AccessDeniedException", message, status)


def _envelope(error: ApiError) -> bytes:
    return msgspec.json.encode(error.body)
