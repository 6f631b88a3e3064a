"""What a call would have consumed in DynamoDB, and the sizes of item collections."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import ceil
from typing import Any, Literal, TypeAlias

from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.values import show_item
from shardkv_gateway.dynamodb.views import IndexView, View
from shardkv_proto.encoding.sizes import item_size

ReturnCapacity: TypeAlias = Literal["INDEXES", "TOTAL", "NONE"]
ReturnMetrics: TypeAlias = Literal["SIZE", "NONE"]
Row: TypeAlias = dict[str, Any]  # Empty where there is none.

READ_UNIT_BYTES, WRITE_UNIT_BYTES = 4_096, 1_024


def is_wanted(option: str | None) -> bool:
    return option is not None and option != "NONE"


class Consumed:
    """Of one table. In a transaction, the table's own part counts twice."""

    def __init__(self, view: View, name_or_arn: str, in_transaction: bool = False) -> None:
        self._view, self._name, self._times = view, name_or_arn, 2 if in_transaction else 1
        self._kinds = ["CapacityUnits"]
        self._table = 0.0
        self._indexes: dict[IndexView, float] = defaultdict(float)

    def read(self, size: int, is_consistent: bool | None, index: IndexView | None = None) -> None:
        units = _units(size, READ_UNIT_BYTES) / (1 if is_consistent else 2)
        if index:
            self._indexes[index] += units
        else:
            self._add("Read", units)

    def write(self, old: Row, new: Row) -> None:
        self._add("Write", _units(max(item_size(old), item_size(new)), WRITE_UNIT_BYTES))
        for index in self._view.indexes.values():
            items = [index.item_of(row) for row in (old, new) if index.has(row)]
            units = [_units(item_size(item), WRITE_UNIT_BYTES) for item in items]
            if len(items) == 2 and all(old[c.name] == new[c.name] for c in index.columns):
                units = [] if items[0] == items[1] else [max(units)]
            if units:
                self._indexes[index] += sum(units)

    def _add(self, kind: str, units: float) -> None:
        self._table += self._times * units
        if self._times > 1:
            self._kinds[1:] = [f"{kind}CapacityUnits"]

    def show(self, detail: ReturnCapacity | None) -> dict[str, Any]:
        total = self._table + sum(self._indexes.values())
        shown: dict[str, Any] = {"TableName": self._name, **dict.fromkeys(self._kinds, total)}
        if detail == "INDEXES":
            shown["Table"] = dict.fromkeys(self._kinds, self._table)
            for index, units in self._indexes.items():
                group = f"{'Local' if index.is_local else 'Global'}SecondaryIndexes"
                shown.setdefault(group, {})[index.name] = dict.fromkeys(self._kinds, units)
        return shown


def capacities(consumed: Iterable[Consumed], detail: ReturnCapacity | None) -> dict[str, Any]:
    if not is_wanted(detail):
        return {}
    return {"ConsumedCapacity": [each.show(detail) for each in consumed]}


def _units(size: int, unit_bytes: int) -> int:
    return max(ceil(size / unit_bytes), 1)


async def collection_metrics(
    store: Store, written: Iterable[tuple[View, Mapping[str, Any]]]
) -> dict[str, list[dict[str, Any]]]:
    """By table, for those with a local index. A collection is no larger than its partition."""
    found: dict[str, list[dict[str, Any]]] = {}
    for view, fields in written:
        if view.has_local_index:
            gigabytes = ceil(await store.largest_partition_bytes(view) / (1 << 30))
            metrics = {
                "ItemCollectionKey": show_item({view.key_names[0]: fields[view.key_names[0]]}),
                "SizeEstimateRangeGB": [0.0, float(max(gigabytes, 1))],
            }
            if metrics not in found.setdefault(view.name, []):
                found[view.name].append(metrics)
    return found
