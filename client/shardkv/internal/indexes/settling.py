"""Settling a transaction, and then waiting for its index entries, as its commit would have.

The home waits for the rows that it sends commit records to. It cannot do so for its own rows, since
a request id does not name them. So the indexes of its table are flushed.
"""

from contextlib import suppress

from shardkv.internal.indexes.shares import Target, flush
from shardkv.internal.requests.dispatcher import Dispatcher
from shardkv.internal.requests.placing import Resalted
from shardkv.internal.retry import parse_name
from shardkv.internal.transactions import settling
from shardkv_proto.errors import Error, InvalidRequest, NotFound, OutcomeUnknown


async def settle(dispatcher: Dispatcher, request_id: str | None) -> int | None:
    """Its version, or None if it did not commit."""
    if (version := await settling.settle(dispatcher, request_id)) is None:
        return None
    network, home = dispatcher.network, parse_name(request_id).home
    assert home
    if (table := network.feed.map.table_with_id(home.table)) is None:
        return version
    for index in table.indexes:
        is_awaited = index.scope == "global" and not (index.asynchronous or index.unique)
        if is_awaited and index.state == "ready":
            try:
                # An index that has been dropped or made anew meanwhile is owed nothing.
                with suppress(NotFound, Resalted, InvalidRequest):
                    await flush(Target(network, table, index))
            except Error as error:
                raise OutcomeUnknown(
                    f"the transaction is waiting for index {index.name!r}: {error}", request_id
                ) from None
    return version
