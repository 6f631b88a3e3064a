"""TagResource, UntagResource and ListTagsOfResource."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias
from unicodedata import category

from msgspec import Meta

from shardkv_gateway.dynamodb.errors import ApiError, invalid, invalid_parameter
from shardkv_gateway.dynamodb.shapes import TABLE_NAME, Shape
from shardkv_gateway.dynamodb.store import Store
from shardkv_proto.admin import SetProperties
from shardkv_proto.limits import TAGS_MAX
from shardkv_proto.records import Table

_MARKS = "_.:/=+-@"  # Beside letters, numbers and spaces.

Key: TypeAlias = Annotated[str, Meta(min_length=1, max_length=128)]


class Tag(Shape):
    key: Key
    value: Annotated[str, Meta(max_length=256)]


class OfResource(Shape, kw_only=True):
    resource_arn: Annotated[str, Meta(min_length=1, max_length=1_283)]

    @property
    def arn(self) -> str:
        arn = self.resource_arn
        if not (arn.startswith("arn:") and TABLE_NAME.match(arn)):
            raise invalid(f"Invalid TableArn: Invalid ResourceArn provided as input {arn}")
        return arn


class TagResource(OfResource, kw_only=True):
    tags: list[Tag]


class UntagResource(OfResource, kw_only=True):
    tag_keys: list[Key]


def checked(tags: Sequence[Tag], present: Mapping[str, str]) -> dict[str, str]:
    given = {tag.key: tag.value for tag in tags}
    if len(given) < len(tags):
        raise invalid("Duplicate Tag Keys provided as input")
    for what, texts in ("Key", given), ("Value", given.values()):
        for text in texts:
            if not all(each in _MARKS or category(each)[0] in "LNZ" for each in text):
                raise invalid(f"The Tag {what} provided is invalid, {what}: {text}")
    if any(key.lower().startswith("aws:") for key in given):
        raise invalid("Tag Key cannot be prefixed with aws:")
    if (count := len(given.keys() | present.keys())) > TAGS_MAX:
        raise invalid_parameter(
            f"Number of Tags exceed the current limit for the provided ResourceArn: {count} is "
            f"over {TAGS_MAX}"
        )
    return given


async def tag(store: Store, request: TagResource) -> dict[str, Any]:
    arn = request.arn
    if not request.tags:
        raise invalid("Atleast one Tag needs to be provided as Input.")
    table = await _table(store, arn)
    await store.change(SetProperties(table.id, {**checked(request.tags, table.tags)}))
    return {}


async def untag(store: Store, request: UntagResource) -> dict[str, Any]:
    arn = request.arn
    if not request.tag_keys:
        raise invalid("Atleast one Tag Key needs to be provided as Input.")
    table = await _table(store, arn)
    if present := table.tags.keys() & request.tag_keys:
        await store.change(SetProperties(table.id, dict.fromkeys(present)))
    return {}


async def list_tags(store: Store, request: OfResource) -> dict[str, Any]:
    try:
        table = await _table(store, request.arn)
    except ApiError as error:
        # DynamoDB does not tell a caller whether another account has a table.
        is_missing = error.kind == "ResourceNotFoundException"
        raise ApiError("AccessDeniedException", str(error)) if is_missing else error from None
    return {"Tags": [Tag(*pair) for pair in table.tags.items()]}


async def _table(store: Store, arn: str) -> Table:
    return (await store.latest_view(arn)).record
