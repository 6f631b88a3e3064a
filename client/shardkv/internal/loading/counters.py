"""Loading into a counter table, which takes no puts: a counter is deleted, and then added to."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardkv.expressions import update_of
from shardkv.internal.requests import drafts
from shardkv.internal.requests.bulk import BulkDeleter
from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv_proto.encoding.counters import amounts_of, check_stripe, only_counts
from shardkv_proto.encoding.rows import EncodedRow, decode_fields, encode_row
from shardkv_proto.errors import Denied, Error, InvalidRequest, PartialWrite
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX
from shardkv_proto.records import Table


def check_counter(table: Table, row: Mapping[str, Any]) -> None:
    """Refuse a row whose add would be, since by then its counter is deleted."""
    amounts = _amounts(table, row)
    if not amounts:
        raise InvalidRequest("a counter needs a number besides its key")
    encode_update(table.schema, update := update_of(add=amounts))
    if not only_counts(update):
        raise InvalidRequest("a counter holds only ints and floats")
    check_stripe(table, *encode_row(table.schema, row))


async def set_counters(dispatcher: Dispatcher, table: Table, rows: Iterable[EncodedRow]) -> None:
    for batch in _batches(rows):
        deleter, adds = BulkDeleter(dispatcher, table), []
        for row in batch:
            deleter.add(key := table.schema.decode(row.position))
            amounts = _amounts(table, decode_fields(row.body))
            adds.append(drafts.update(table.schema, key, add=amounts))
        try:
            await deleter.finish(None)
            for result in await dispatcher.write_many(table, adds):
                unwrap(result)
        except Denied:
            raise
        except Error as error:
            raise PartialWrite(f"some counters may be deleted and not set: {error}") from None


def _amounts(table: Table, row: Mapping[str, Any]) -> dict[str, Any]:
    """An empty cell is a field that this counter lacks."""
    return amounts_of(table.schema, {name: v for name, v in row.items() if v not in (None, "")})


def _batches(rows: Iterable[EncodedRow]) -> Iterator[list[EncodedRow]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row.body)
        if len(batch) == BATCH_ITEMS_MAX or size >= BATCH_BYTES_MAX:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
