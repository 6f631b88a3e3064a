"""The requests that define tables, and the keys and indexes that they amount to."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, field

from shardkv.internal.commands import idempotency_token
from shardkv_gateway.dynamodb.errors import invalid, invalid_parameter, not_served
from shardkv_gateway.dynamodb.shapes import IndexName, Shape, TableName
from shardkv_gateway.dynamodb.store import name_in
from shardkv_gateway.dynamodb.streams.catalog import StreamSpecification
from shardkv_gateway.dynamodb.tables.tags import Tag
from shardkv_gateway.dynamodb.views import IndexSettings, ProjectionType
from shardkv_proto.encoding.indexes import Index, IndexColumn
from shardkv_proto.encoding.keys import KeyType
from shardkv_proto.encoding.schema import Column, Schema
from shardkv_proto.records import Table

UNITS_MAX = 1_000_000_000_000
LOCAL_INDEXES_MAX, GLOBAL_INDEXES_MAX = 5, 20
INCLUDED_MAX = 100  # In all of a table's indexes.
CLASS_SETTING = "dynamodb.class"
ON_DEMAND_SETTING = "dynamodb.on_demand_since"  # Only once the billing mode has changed.
_KEY_PARTS_MAX = 4  # Of a global index's partition key, and again of its sort key.
_COLUMN_TYPES: dict[str, KeyType] = {"S": "str", "N": "decimal", "B": "bytes"}

AttributeName: TypeAlias = Annotated[str, Meta(min_length=1, max_length=255)]
Units: TypeAlias = Annotated[int, Meta(ge=1, le=UNITS_MAX)]
Types: TypeAlias = Mapping[str, KeyType]  # By attribute.


class AttributeDefinition(Shape):
    attribute_name: AttributeName
    attribute_type: Literal["B", "N", "S"]


class KeyElement(Shape):
    attribute_name: AttributeName
    key_type: Literal["HASH", "RANGE"]


class Provisioned(Shape):
    write_capacity_units: Units
    read_capacity_units: Units


class OnDemand(Shape):
    max_read_request_units: Annotated[int, Meta(ge=-1, le=UNITS_MAX)] | None = None
    max_write_request_units: Annotated[int, Meta(ge=-1, le=UNITS_MAX)] | None = None


class Warm(Shape):
    read_units_per_second: Units | None = None
    write_units_per_second: Units | None = None


class Capacity(Shape, kw_only=True):
    """Of a table or a global index. With nothing provisioned, it is paid for by the request."""

    provisioned_throughput: Provisioned | None = None
    on_demand_throughput: OnDemand | None = None
    warm_throughput: Warm | None = None


def capacity_setting(index: str = "") -> str:
    return f"dynamodb.capacity/{index}"


def capacity_of(table: Table, index: str = "") -> Capacity:
    return msgspec.json.decode(table.settings.get(capacity_setting(index), "{}"), type=Capacity)


def on_demand_since(table: Table) -> int | None:
    """The version at which it last came to be paid for by the request, if it ever has."""
    if version := table.settings.get(ON_DEMAND_SETTING):
        return int(version)
    return None if capacity_of(table).provisioned_throughput else table.created


class Projection(Shape):
    projection_type: ProjectionType | None = None
    non_key_attributes: Annotated[list[AttributeName], Meta(min_length=1, max_length=20)] | None = (
        None
    )


class OfIndex(Capacity, kw_only=True):
    index_name: IndexName


class IndexDefinition(OfIndex, kw_only=True):
    key_schema: Annotated[list[KeyElement], Meta(min_length=1, max_length=2 * _KEY_PARTS_MAX)]
    projection: Projection


class IndexUpdate(Shape):
    create: IndexDefinition | None = None
    update: OfIndex | None = None
    delete: OfIndex | None = None


class Encryption(Shape):
    enabled: bool | None = None


class OfTable(Shape, kw_only=True):
    table_name: TableName | None = None

    @property
    def name(self) -> str:
        if self.table_name is None:
            raise invalid(
                "The parameter 'TableName' is required but was not present in the request"
            )
        return name_in(self.table_name)


class TableOptions(OfTable, kw_only=True):
    billing_mode: Literal["PROVISIONED", "PAY_PER_REQUEST"] | None = None
    provisioned_throughput: Provisioned | None = None
    on_demand_throughput: OnDemand | None = None
    warm_throughput: Warm | None = None
    table_class: Literal["STANDARD", "STANDARD_INFREQUENT_ACCESS"] | None = None
    deletion_protection_enabled: bool | None = None
    stream_specification: StreamSpecification | None = None
    sse_specification: Encryption | None = field(default=None, name="SSESpecification")

    # What is not served.
    resource_policy: Any = None
    replica_updates: Any = None
    multi_region_consistency: Any = None
    global_table_source_arn: Any = None
    global_table_witness_updates: Any = None
    global_table_settings_replication_mode: Any = None
    disassociation_protection_enabled: Any = None
    vector_indexes: Any = None
    vector_index_updates: Any = None

    def check_served(self) -> None:
        if self.sse_specification and self.sse_specification.enabled:
            raise not_served(
                "encryption with KMS keys (SSESpecification): encrypt the nodes' disks"
            )
        for member in msgspec.structs.fields(TableOptions):
            if member.type is Any and getattr(self, member.name):
                raise not_served(f"the parameter {member.encode_name}")

    @property
    def capacity(self) -> Capacity:
        return Capacity(
            provisioned_throughput=self.provisioned_throughput,
            on_demand_throughput=self.on_demand_throughput,
            warm_throughput=self.warm_throughput,
        )


class CreateTable(TableOptions, kw_only=True):
    attribute_definitions: list[AttributeDefinition]
    key_schema: Annotated[list[KeyElement], Meta(min_length=1, max_length=2)]
    local_secondary_indexes: list[IndexDefinition] | None = None
    global_secondary_indexes: list[IndexDefinition] | None = None
    tags: list[Tag] | None = None


class UpdateTable(TableOptions, kw_only=True):
    attribute_definitions: list[AttributeDefinition] | None = None
    global_secondary_index_updates: list[IndexUpdate] | None = None


def types_of(definitions: Sequence[AttributeDefinition]) -> Types:
    types = {each.attribute_name: _COLUMN_TYPES[each.attribute_type] for each in definitions}
    if len(types) < len(definitions):
        raise invalid("Cannot have two attributes with the same name")
    return types


def layout_of(request: CreateTable) -> tuple[Schema, list[Index]]:
    types = types_of(request.attribute_definitions)
    if len(request.key_schema) > len(types):
        raise invalid("Invalid KeySchema: Some index key attribute have no definition")
    hashed, ordered = _key_names(request.key_schema, types, 1)
    schema = Schema(*(tuple(Column(n, types[n]) for n in names) for names in (hashed, ordered)))
    local, others = request.local_secondary_indexes, request.global_secondary_indexes
    for kind, given in ("Local", local), ("Global", others):
        if given == []:
            raise invalid_parameter(f"List of {kind}SecondaryIndexes is empty")
    if len(local or ()) > LOCAL_INDEXES_MAX:
        raise invalid_parameter(
            f"Number of LocalSecondaryIndexes exceeds per-table limit of {LOCAL_INDEXES_MAX}"
        )
    if len(others or ()) > GLOBAL_INDEXES_MAX:
        raise invalid_parameter(
            f"GlobalSecondaryIndex count exceeds the per-table limit of {GLOBAL_INDEXES_MAX}"
        )
    indexes = [_local_index(each, types, schema) for each in local or ()]
    indexes += [global_index(each, types) for each in others or ()]
    check_together(indexes)
    used = dict.fromkeys([*schema.names, *(c.name for index in indexes for c in index.columns)])
    if len(used) < len(types):
        raise invalid_parameter(
            f"Some AttributeDefinitions are not used. AttributeDefinitions: [{', '.join(types)}], "
            f"keys used: [{', '.join(used)}]"
            if indexes
            else "Number of attributes in KeySchema does not exactly match number of attributes "
            "defined in AttributeDefinitions"
        )
    return schema, indexes


def check_together(indexes: Sequence[Index]) -> None:
    names = [index.name for index in indexes]
    for name in names:
        if names.count(name) > 1:
            raise invalid_parameter(f"Duplicate index name: {name}")
    count = sum(len(IndexSettings.of(index).included) for index in indexes)
    if count > INCLUDED_MAX:
        raise invalid_parameter(
            f"Number of projected attributes in all indexes exceeds limit of {INCLUDED_MAX}, "
            f"number of projected attributes:{count}"
        )


def global_index(given: IndexDefinition, types: Types) -> Index:
    hashed, ordered = _key_names(given.key_schema, types, _KEY_PARTS_MAX)
    return _index(given, types, hashed, ordered, is_local=False)


def _local_index(given: IndexDefinition, types: Types, schema: Schema) -> Index:
    if not schema.ordered:
        raise invalid_parameter(
            "Table KeySchema does not have a range key, which is required when specifying a "
            "LocalSecondaryIndex"
        )
    hashed, ordered = _key_names(given.key_schema, types, 1)
    if not ordered:
        raise invalid_parameter(
            f"Index KeySchema does not have a range key for index: {given.index_name}"
        )
    if hashed[0] != schema.names[0]:
        raise invalid_parameter(
            "Index KeySchema does not have the same leading hash key as table KeySchema for "
            f"index: {given.index_name}. index hash key: {hashed[0]}, "
            f"table hash key: {schema.names[0]}"
        )
    return _index(given, types, hashed, ordered, is_local=True)


def _index(
    given: IndexDefinition, types: Types, hashed: list[str], ordered: list[str], is_local: bool
) -> Index:
    kind, included = given.projection.projection_type, given.projection.non_key_attributes or []
    if kind is None:
        raise invalid_parameter("Unknown ProjectionType: null")
    if (kind == "INCLUDE") != bool(included):
        raise invalid_parameter(
            f"ProjectionType is {kind}, but NonKeyAttributes is {'' if included else 'not '}"
            "specified"
        )
    if len(set(included)) < len(included):
        raise invalid_parameter("Duplicate attribute name in NonKeyAttributes")
    return Index(
        name=given.index_name,
        columns=tuple(IndexColumn(name, types[name]) for name in hashed + ordered),
        scope="local" if is_local else "global",
        by="range" if is_local else "hash",
        sparse=True,
        settings=msgspec.json.encode(IndexSettings(kind, tuple(included), len(hashed))).decode(),
        token=idempotency_token(),
    )


def _key_names(key: list[KeyElement], types: Types, parts_max: int) -> tuple[list[str], list[str]]:
    """Those of the partition key, and those of the sort key."""
    names, kinds = [each.attribute_name for each in key], [each.key_type for each in key]
    if not types.keys() >= set(names):
        raise invalid_parameter(
            "Some index key attributes are not defined in AttributeDefinitions. "
            f"Keys: [{', '.join(names)}], AttributeDefinitions: [{', '.join(types)}]"
        )
    if len(set(names)) < len(names):
        raise invalid(
            "Both the Hash Key and the Range Key element in the KeySchema have the same name"
        )
    hashed = kinds.count("HASH")
    if kinds[0] != "HASH":
        raise invalid("Invalid KeySchema: The first KeySchemaElement is not a HASH key type")
    if hashed > parts_max == 1:
        raise invalid("Invalid KeySchema: The second KeySchemaElement is not a RANGE key type")
    if kinds != sorted(kinds) or max(hashed, len(kinds) - hashed) > parts_max:
        raise invalid(
            f"Invalid KeySchema: It has up to {parts_max} of each key type, the HASH keys first"
        )
    return names[:hashed], names[hashed:]
