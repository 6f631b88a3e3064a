"""A page of one shard's records, from its table's change feed."""

from typing import Any

from xxhash import xxh3_128_hexdigest

from shardkv.internal.history.cursors import Place
from shardkv.internal.history.merge import BUFFER_BYTES, Merge, Merged
from shardkv.internal.requests.calls import Network
from shardkv_gateway.dynamodb.store import ARN_PREFIX
from shardkv_gateway.dynamodb.streams.catalog import Source
from shardkv_gateway.dynamodb.streams.positions import SHARDS, Position
from shardkv_gateway.dynamodb.values import show_item
from shardkv_proto.encoding.rows import HEADER, fields_of
from shardkv_proto.encoding.salts import unsalted
from shardkv_proto.encoding.sizes import item_size
from shardkv_proto.operations import ChangeKind

PAGE_BYTES_MAX = 1 << 20
_EXAMINED_BYTES_MAX = 16 << 20  # For one page, however few of the changes are its shard's.
_CHANGE_BYTES = 1 << 10  # What examining one counts as, beside its rows.
_REGION = ARN_PREFIX.split(":")[3]
_EXPIRY = {"PrincipalId": "dynamodb.amazonaws.com", "Type": "Service"}


class Page:
    def __init__(self, source: Source, shard: int, after: Position, limit: int) -> None:
        self.records: list[dict[str, Any]] = []
        self.position = after  # All up to here has been examined.
        self._source, self._shard, self._limit = source, shard, limit
        self._arn = source.arn
        self._size_bytes = self._examined_bytes = 0
        self._last = Position(0)  # Of the feed's latest change.

    async def fill(self, network: Network, through: int) -> None:
        """Raises `HistoryGone`."""
        if self.position >= Position(through):
            return
        buffer_bytes = min(2 * SHARDS * self._limit * _CHANGE_BYTES, BUFFER_BYTES)
        start = Place(self.position.whole_version)
        merge = Merge([self._source.table], start, through, buffer_bytes)
        try:
            while changes := await merge.next(network):
                if not all(map(self._take, changes)):
                    return
            self.position = Position(through)
        finally:
            merge.close(network)

    def _take(self, change: Merged) -> bool:
        """Returns whether there is room for more."""
        changed, table = change.record, change.share.layout.table
        if not self._source.stream.has_key_of(table):  # A rekey has ended the stream meanwhile.
            return False
        earlier = self._last.changes if self._last.version == changed.version else 0
        position = self._last = Position(changed.version, earlier + 1)
        if position <= self.position:
            return True
        is_ours = unsalted(table.salts, changed.position)[0] % SHARDS == self._shard
        if is_ours and (record := self._record(change, position)):
            self._size_bytes += record["dynamodb"]["SizeBytes"]
            if self.records and self._size_bytes > PAGE_BYTES_MAX:
                return False
            self.records.append(record)
        self.position = Position(changed.version) if change.place.ends_version else position
        self._examined_bytes += _CHANGE_BYTES + len(changed.old) + len(changed.new)
        return len(self.records) < self._limit and self._examined_bytes < _EXAMINED_BYTES_MAX

    def _record(self, change: Merged, position: Position) -> dict[str, Any] | None:
        """None for a write that left the item as it was."""
        changed, view = change.record, self._source.stream.view_type
        if changed.old[HEADER.size :] == changed.new[HEADER.size :]:
            return None
        old, new = (fields_of(stored) if stored else {} for stored in (changed.old, changed.new))
        old_item, new_item = show_item(old), show_item(new)
        if old_item == new_item:
            return None
        key = {name: (new or old)[name] for name in change.share.layout.table.schema.names}
        number = position.sequence_number(self._shard)
        body: dict[str, Any] = {
            "ApproximateCreationDateTime": changed.version // 1_000_000,
            "Keys": show_item(key),
            "SequenceNumber": number,
            "SizeBytes": item_size(key),
            "StreamViewType": view,
        }
        for age, name, row, item in (
            ("NEW", "NewImage", new, new_item),
            ("OLD", "OldImage", old, old_item),
        ):
            if row and age in view:
                body[name] = item
                body["SizeBytes"] += item_size(row)
        record = {
            "eventID": xxh3_128_hexdigest(f"{self._arn} {number}".encode()),
            "eventName": "MODIFY" if old and new else "INSERT" if new else "REMOVE",
            "eventVersion": "1.1",
            "eventSource": "aws:dynamodb",
            "awsRegion": _REGION,
            "dynamodb": body,
        }
        return record | {"userIdentity": _EXPIRY} if changed.kind == ChangeKind.EXPIRE else record
