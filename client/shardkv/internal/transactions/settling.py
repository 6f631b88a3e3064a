"""Settling a transaction whose commit was left in doubt."""

from msgspec.structs import replace

from shardkv.internal.requests.commits import Submission
from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv.internal.requests.placing import how_gone
from shardkv.internal.retry import parse_name
from shardkv_proto.errors import (
    ConditionFailed,
    Conflict,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
)


async def settle(dispatcher: Dispatcher, request_id: str | None) -> int | None:
    """Its version, or None. If its home knew no outcome, it logs a conflict and so makes one."""
    name, map = parse_name(request_id), dispatcher.network.feed.map
    if (home := name.home) is None:
        raise InvalidRequest(
            "the request id is not that of a transaction: to settle a single write, repeat it "
            "with the id"
        )
    if (table := map.table_with_id(home.table)) is None:
        raise OutcomeUnknown(
            "the transaction's outcome was kept with the first table that it wrote to, which has "
            f"been {how_gone(map)}: read its other rows to find out",
            request_id,
        )
    if then := map.layout(home.layout):
        table = replace(table, layout=home.layout, schema=then.table.schema)
    outcome = await dispatcher.commit(table, Submission(home.position, sent_home=home), name)
    is_refusal = isinstance(outcome, ConditionFailed | NotFound | InvalidRequest | Conflict)
    return None if is_refusal else unwrap(outcome).version
