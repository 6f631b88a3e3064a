"""TransactGetItems and TransactWriteItems.

Reads come from a snapshot, and so never conflict. Writes are first sent with no reads, since
primaries test their conditions. A primary names only the first write that failed, and DynamoDB
gives a reason for each. So after a failure the transaction runs again, reads every row, and works
out each reason here. Those reads are validated like any others.

`ClientRequestToken` is a row with a digest of the request, written by the same transaction.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from shardkv.internal.commands import idempotency_token
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Draft
from shardkv.internal.transactions.attempt import Attempt
from shardkv_gateway.dynamodb.batches import check_distinct
from shardkv_gateway.dynamodb.capacity import (
    Consumed,
    ReturnCapacity,
    ReturnMetrics,
    Row,
    capacities,
    collection_metrics,
    is_wanted,
)
from shardkv_gateway.dynamodb.errors import ApiError, KeyMismatch, invalid, translated
from shardkv_gateway.dynamodb.items import Projecting, shown
from shardkv_gateway.dynamodb.shapes import Shape, TableName
from shardkv_gateway.dynamodb.store import Store, settled
from shardkv_gateway.dynamodb.values import read_item
from shardkv_gateway.dynamodb.views import View
from shardkv_gateway.dynamodb.writes import CONDITION_FAILED, Conditional, Write
from shardkv_proto import evaluation, operations
from shardkv_proto.access import REQUEST_TOKENS_TABLE
from shardkv_proto.admin import CreateTable
from shardkv_proto.encoding.indexes import check_row
from shardkv_proto.encoding.rows import decode_fields, fields_of, stored_row
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.sizes import check_rules, item_size
from shardkv_proto.errors import ConditionFailed, Conflict, InvalidRequest, OutcomeUnknown
from shardkv_proto.limits import TRANSACTION_BYTES_MAX
from shardkv_proto.operations import Kind
from shardkv_proto.records import Table

ITEMS_MAX = 100
TOKEN_TTL = "10m"

_ITEMS = Meta(min_length=1, max_length=ITEMS_MAX)
_DUPLICATES = "Transaction request cannot include multiple operations on one item"
_NO_REASON = {"Code": "None"}
_CONFLICT = {"Code": "TransactionConflict", "Message": "Transaction is ongoing for the item"}


class Get(Projecting, kw_only=True):
    table_name: TableName
    key: dict[str, Any]


class GetAction(Shape):
    get: Get


class TransactGetItems(Shape):
    transact_items: Annotated[list[GetAction], _ITEMS]
    return_consumed_capacity: ReturnCapacity | None = None


class Put(Conditional, kw_only=True):
    item: dict[str, Any]


class Delete(Conditional, kw_only=True):
    key: dict[str, Any]


class ConditionCheck(Delete, kw_only=True):
    condition_expression: str


class Update(Delete, kw_only=True):
    update_expression: str

    def texts(self) -> dict[str, str | None]:
        return {"UpdateExpression": self.update_expression, **super().texts()}


class WriteAction(Shape):
    condition_check: ConditionCheck | None = None
    put: Put | None = None
    update: Update | None = None
    delete: Delete | None = None

    def compile(self) -> tuple[str, Write]:
        kinds = (Kind.CHECK, Kind.PUT, Kind.UPDATE, Kind.DELETE)
        members = (self.condition_check, self.put, self.update, self.delete)
        given = [(kind, each) for kind, each in zip(kinds, members, strict=True) if each]
        if len(given) != 1:
            raise invalid("TransactItems can only contain one of Check, Put, Update or Delete")
        [(kind, each)] = given
        return each.table_name, each.compile(kind, each.item if isinstance(each, Put) else each.key)


class TransactWriteItems(Shape):
    transact_items: Annotated[list[WriteAction], _ITEMS]
    return_consumed_capacity: ReturnCapacity | None = None
    return_item_collection_metrics: ReturnMetrics | None = None
    client_request_token: Annotated[str, Meta(min_length=1, max_length=36)] | None = None


class _Step(NamedTuple):
    view: View
    name_or_arn: str
    write: Write
    draft: Draft


class _Token(NamedTuple):
    table: Table
    draft: Draft
    digest: bytes


async def get_items(store: Store, request: TransactGetItems) -> dict[str, Any]:
    gets = [action.get for action in request.transact_items]
    asked = [(read_item(get.key), get.projection()) for get in gets]
    views = [await store.view(get.table_name) for get in gets]
    keys, reasons = [], []
    for view, (key, projection) in zip(views, asked, strict=True):
        view.check_paths(projection)
        try:
            keys.append(view.key(key))
            reasons.append(_NO_REASON)
        except KeyMismatch as mismatch:
            reasons.append(_invalid(mismatch))
    _cancel_for_any(reasons)
    positions = [(v.name, v.schema.position(key)) for v, key in zip(views, keys, strict=True)]
    check_distinct(positions, _DUPLICATES)
    places: dict[str, list[int]] = {}  # By table.
    for place, view in enumerate(views):
        places.setdefault(view.name, []).append(place)
    found = await _at_one_instant(
        store, [(views[own[0]], [keys[place] for place in own]) for own in places.values()]
    )
    rows: dict[int, Row] = {}
    for own, batch in zip(places.values(), found, strict=True):
        rows |= {place: row or {} for place, row in zip(own, batch, strict=True)}
    consumed = _meters(zip(views, (get.table_name for get in gets), strict=True))
    sizes = {place: item_size(row) for place, row in rows.items()}
    _check_size(sum(sizes.values()))
    responses = []
    for place, (view, (_, projection)) in enumerate(zip(views, asked, strict=True)):
        consumed[view.name].read(sizes[place], is_consistent=True)
        responses.append({"Item": item} if (item := shown(rows[place], projection)) else {})
    return {"Responses": responses} | capacities(
        consumed.values(), request.return_consumed_capacity
    )


async def _at_one_instant(
    store: Store, reads: Sequence[tuple[View, list[Any]]], may_repeat: bool = True
) -> list[list[Any]]:
    """A snapshot shows a row until its expiry has been logged, which a plain read sees to."""
    async with store.db.snapshot(*(view.name for view, _ in reads)) as snapshot:
        found = await asyncio.gather(*(v.table.get_many(keys, at=snapshot) for v, keys in reads))
    expiries = (row.expiry_ms for rows in found for row in rows if row)
    if may_repeat and any(0 < 1000 * expiry_ms <= snapshot.version for expiry_ms in expiries):
        await asyncio.gather(*(view.table.get_many(keys) for view, keys in reads))
        return await _at_one_instant(store, reads, may_repeat=False)
    return found


async def write_items(store: Store, request: TransactWriteItems) -> dict[str, Any]:
    steps = await _steps(store, [action.compile() for action in request.transact_items])
    token = await _token(store, request)
    reply: dict[str, Any] = {}
    if request.return_item_collection_metrics == "SIZE":
        written = [
            (each.view, each.write.fields) for each in steps if each.write.kind != Kind.CHECK
        ]
        if metrics := await collection_metrics(store, written):
            reply["ItemCollectionMetrics"] = metrics
    consumed = await _run(store, steps, token, is_wanted(request.return_consumed_capacity))
    return reply | capacities(consumed, request.return_consumed_capacity)


async def _steps(store: Store, writes: Sequence[tuple[str, Write]]) -> list[_Step]:
    steps, reasons = [], []
    for name, write in writes:
        view = await store.view(name)
        try:
            steps.append(_Step(view, name, write, write.draft(view)))
            reasons.append(_NO_REASON)
        except KeyMismatch as mismatch:
            reasons.append(_invalid(mismatch))
    _cancel_for_any(reasons)
    check_distinct([(each.view.name, each.draft[0]) for each in steps], _DUPLICATES)
    _check_size(sum(len(each.draft[2]) for each in steps))
    return steps


async def _token(store: Store, request: TransactWriteItems) -> _Token | None:
    if request.client_request_token is None:
        return None
    map, key = store.connection.feed.map, request.client_request_token
    table = map.tables.get(REQUEST_TOKENS_TABLE) or await _make_tokens_table(store.whole)
    if map.limit:  # Each team has its own, which outlast a change of its access key.
        key = f"{sha256(' '.join(sorted(map.limit.patterns)).encode()).hexdigest()}/{key}"
    digest = sha256(msgspec.json.encode(request.transact_items, order="sorted")).digest()
    row = {"token": key, "digest": digest}
    return _Token(table, drafts.put(table.schema, row, if_absent=True, ttl=TOKEN_TTL), digest)


async def _make_tokens_table(store: Store) -> Table:
    """On a quorum if need be, since the transaction itself can do without a node."""
    schema, token = Schema.parse(hash="token:str"), idempotency_token()
    with suppress(ConditionFailed):  # Another call has made it.
        await store.db.admin(CreateTable(REQUEST_TOKENS_TABLE, schema, token, quorum_suffices=True))
    return await store.record(REQUEST_TOKENS_TABLE)


async def _run(
    store: Store, steps: Sequence[_Step], token: _Token | None, reads_first: bool
) -> Iterable[Consumed]:
    """What it consumed, if it `reads_first`."""
    attempt = Attempt(store.connection.dispatcher)
    while True:
        try:
            consumed, is_repeat = await _read(attempt, steps, token) if reads_first else ((), False)
            if not is_repeat:
                await _commit(store, attempt, steps, token)
            return consumed
        except Conflict as conflict:
            with suppress(Conflict):
                attempt = await attempt.retry(conflict)
                continue
            # A cancellation is final, so it must not deny what an earlier call has committed.
            if token and _is_repeat(token, await _token_row(store, token)):
                return ()
            raise _cancelled([_CONFLICT] * len(steps)) from None
        except (ConditionFailed, InvalidRequest) as error:
            if error.index is None:
                raise
            if reads_first:  # It is something that only a node can know, such as a unique value.
                reasons = [_NO_REASON] * len(steps)
                reasons[min(error.index, len(steps) - 1)] = _invalid(error)
                raise _cancelled(reasons) from None
            attempt, reads_first = Attempt(attempt.dispatcher), True


async def _commit(
    store: Store, attempt: Attempt, steps: Sequence[_Step], token: _Token | None
) -> None:
    for step in steps:
        attempt.write(step.view.record, step.draft)
    if token:
        attempt.write(token.table, token.draft)
    try:
        await attempt.commit()
    except OutcomeUnknown as doubt:
        if await settled(doubt, store.db.settle) is None:
            raise Conflict("the transaction did not commit") from None


async def _read(
    attempt: Attempt, steps: Sequence[_Step], token: _Token | None
) -> tuple[Iterable[Consumed], bool]:
    """What the writes will consume, and whether the token has been used for them already."""
    places = [(step.view.record, step.draft[0]) for step in steps]
    places += [(token.table, token.draft[0])] if token else []
    found = await asyncio.gather(*(attempt.get(*place) for place in places))
    consumed = _meters((step.view, step.name_or_arn) for step in steps)
    if token and _is_repeat(token, found.pop()):
        for step, stored in zip(steps, found, strict=True):
            consumed[step.view.name].read(item_size(fields_of(stored)) if stored else 0, True)
        return consumed.values(), True
    reasons = list(map(partial(_reason, consumed), steps, found))
    try:
        _cancel_for_any(reasons)
    except ApiError as cancellation:
        await attempt.abort(cancellation)
        raise
    return consumed.values(), False


async def _token_row(store: Store, token: _Token) -> bytes:
    return await Attempt(store.connection.dispatcher).get(token.table, token.draft[0])


def _is_repeat(token: _Token, stored: bytes) -> bool:
    if stored and fields_of(stored)["digest"] != token.digest:
        raise ApiError(
            "IdempotentParameterMismatchException",
            "Request parameters do not match those of an earlier request with this token",
        )
    return bool(stored)


def _reason(consumed: dict[str, Consumed], step: _Step, stored: bytes) -> dict[str, Any]:
    """As its primary would decide. It also counts what the write consumes."""
    table, write = step.view.record, operations.Write(0, *step.draft)
    old = fields_of(stored) if stored else {}
    if evaluation.unmet(write, stored, old):
        shown = step.write.shown_on_failure(old)
        return {"Code": "ConditionalCheckFailed", "Message": CONDITION_FAILED, **shown}
    new = {Kind.PUT: step.write.fields, Kind.CHECK: old}.get(step.write.kind, {})
    if write.kind == Kind.UPDATE:
        try:
            body = evaluation.updated(table.schema, write, fields_of(stored) if stored else {})
            assert body  # It makes its row if need be.
            check_rules(table, stored_row(0, body))
            check_row(table.live_indexes, new := decode_fields(body))
        except InvalidRequest as error:
            return _invalid(translated(error))
    consumed[step.view.name].write(old, new)
    return _NO_REASON


def _meters(tables: Iterable[tuple[View, str]]) -> dict[str, Consumed]:
    return {view.name: Consumed(view, given, in_transaction=True) for view, given in tables}


def _check_size(size: int) -> None:
    if size > TRANSACTION_BYTES_MAX:
        raise invalid("Transaction request cannot be larger than 4 MB")


def _invalid(error: Exception) -> dict[str, Any]:
    return {"Code": "ValidationError", "Message": str(error)}


def _cancel_for_any(reasons: list[dict[str, Any]]) -> None:
    if any(reason is not _NO_REASON for reason in reasons):
        raise _cancelled(reasons)


def _cancelled(reasons: list[dict[str, Any]]) -> ApiError:
    codes = ", ".join(reason["Code"] for reason in reasons)
    return ApiError(
        "TransactionCanceledException",
        f"Transaction cancelled, please refer cancellation reasons for specific reasons [{codes}]",
        CancellationReasons=reasons,
    )
