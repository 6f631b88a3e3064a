"""Decoding requests, whose constraints are declared once, on a `Shape`.

msgspec checks them at almost no cost. Only a request that fails is walked again here, to list its
faults in DynamoDB's words.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from shardkv_gateway.dynamodb.errors import TOO_DEEP, ApiError, invalid, malformed

_FAULTS_MAX = 10
_WALKED_MAX = 101  # Of a list or a map, as for what is shown of it.
_SHOWN_CHARACTERS_MAX = 2_000
_NAME = "[a-zA-Z0-9_.-]"
_NAME_RULES = (
    "Member must have length less than or equal to 255, "
    "Member must have length greater than or equal to 3, "
    f"Member must satisfy regular expression pattern: {_NAME}+"
)
_ARN = r"arn:aws[a-z-]*:dynamodb:[a-z0-9-]*:[0-9]*:table/"
_HALF_A_CHARACTER = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)

TABLE_NAME = re.compile(rf"\A(?:{_ARN})?({_NAME}{{3,255}})\Z")

TableName: TypeAlias = Annotated[str, Meta(pattern=TABLE_NAME.pattern)]  # Or its ARN.
IndexName: TypeAlias = Annotated[str, Meta(pattern=rf"\A{_NAME}{{3,255}}\Z")]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=(1 << 63) - 1)]


class Shape(Struct, kw_only=True, rename="pascal", omit_defaults=True):
    """A structure of the API. Null is the same as absent, and unknown members are ignored."""


S = TypeVar("S", bound=Shape)


@cache
def _decoder(shape: type[Shape]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape)


def decode(shape: type[S], body: bytes) -> S:
    try:
        try:
            request: S = _decoder(shape).decode(body)
        except msgspec.ValidationError as error:
            faults = list(islice(_faults(shape, msgspec.json.decode(body), ""), _FAULTS_MAX))
            of_name = [fault for fault in faults if " at 'tableName' " in fault]
            raise violations(*of_name or faults) if faults else malformed(str(error)) from None
    except RecursionError:
        raise invalid(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if half := _HALF_A_CHARACTER.search(body):  # msgspec takes it for a body that is cut short.
            raise malformed(
                f"A string has an unpaired surrogate, {half[0].decode()}: half of a character"
            ) from None
        raise malformed(str(error)) from None
    return request


def violations(*faults: str) -> ApiError:
    count = f"{len(faults)} validation error{'s' * (len(faults) > 1)}"
    return invalid(f"{count} detected: {'; '.join(faults)}")


def fault(value: Any, path: str, constraint: str) -> str:
    shown = "null" if value is None else f"'{_show(value)}'"
    return f"Value {shown} at '{path}' failed to satisfy constraint: {constraint}"


def _show(value: Any) -> str:
    """As Java prints it, with long lists and texts cut short."""
    if isinstance(value, Struct):
        value = msgspec.to_builtins(value)
    if type(value) is list:
        return f"[{_cut(', '.join(map(_show, value[:_WALKED_MAX])))}]"
    if type(value) is not dict:
        return _cut(str(value))
    if value.keys() == {"AttributeName", "KeyType"}:
        return "KeySchemaElement(attributeName={AttributeName}, keyType={KeyType})".format(**value)
    pairs = (f"{name}={_show(each)}" for name, each in islice(value.items(), _WALKED_MAX))
    return f"{{{', '.join(pairs)}}}"


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS_MAX else f"{text[:_SHOWN_CHARACTERS_MAX]}..."


def _faults(hint: Any, value: Any, path: str) -> Iterator[str]:
    """A value of the wrong JSON type has none, and is left to msgspec's own words."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        if value is not None:
            yield from _faults(next(e for e in arguments if e is not NoneType), value, path)
    elif value is None and path and hint is not Any:
        yield fault(None, path, "Member must not be null")
    elif origin is Annotated:
        if type(value) is (get_origin(arguments[0]) or arguments[0]):
            yield from (fault(value, path, f"Member must {e}") for e in _unmet(arguments[1], value))
            yield from _faults(arguments[0], value, path)
    elif origin is Literal and type(value) is str and value not in arguments:
        yield fault(value, path, f"Member must satisfy enum value set: [{', '.join(arguments)}]")
    elif origin is list and type(value) is list:
        for number, each in enumerate(value[:_WALKED_MAX], 1):
            yield from _faults(arguments[0], each, f"{path}.{number}.member")
    elif origin is dict and type(value) is dict and arguments[1] is not Any:
        if arguments[0] == TableName and not all(map(TABLE_NAME.match, value)):
            yield fault(value, path, f"Map keys must satisfy constraint: [{_NAME_RULES}]")
        for key, each in islice(value.items(), _WALKED_MAX):
            yield from _faults(arguments[1], each, f"{path}.{key}.member")
    elif not origin and isinstance(hint, type) and issubclass(hint, Shape) and type(value) is dict:
        for name, member in _members(hint):
            inner = f"{path}.{name[0].lower()}{name[1:]}".lstrip(".")
            yield from _faults(member, value.get(name), inner)


@cache
def _members(shape: type[Shape]) -> list[tuple[str, Any]]:
    return [(field.encode_name, field.type) for field in msgspec.structs.fields(shape)]


def _unmet(meta: Meta, value: Any) -> Iterator[str]:
    least, most = meta.min_length, meta.max_length
    if meta.pattern:  # Only names have one.
        if re.search(meta.pattern, value):
            return
        least, most = 3, 255
        if not value and meta.pattern == TABLE_NAME.pattern:  # It is judged as an ARN may be.
            least = 1
        elif not re.fullmatch(f"{_NAME}+", value):
            yield f"satisfy regular expression pattern: {_NAME}+"
    if least is not None and len(value) < least:
        yield f"have length greater than or equal to {least}"
    if most is not None and len(value) > most:
        yield f"have length less than or equal to {most}"
    if meta.ge is not None and value < meta.ge:
        yield f"have value greater than or equal to {meta.ge}"
    if meta.le is not None and value > meta.le:
        yield f"have value less than or equal to {meta.le}"
