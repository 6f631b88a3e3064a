"""A row's fields and filters, as they are typed on a command line."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardkv_cli.values import field_value, load_json
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.paths import Path as FieldPath
from shardkv_proto.expressions.tree import Compare, Condition, Value
from shardkv_proto.indexes import Index, IndexColumn
from shardkv_proto.limits import ROW_BYTES_MAX
from shardkv_proto.text import TYPE_NAMES, parse_text

_JSON_OBJECT = re.compile(r"""\s*\{\s*["'}]""")
# Spaces after the operator are dropped only if there are some before it.
_FILTER = re.compile(
    r"([^<>=!]*[^<>=!\s])(\s+)?(!=|<=|>=|==|=(?![<>])|<(?!>)|>)(?(2)\s*)(.*)", re.S
)


def is_json_object(word: str) -> bool:
    """Whether a word is meant as one. If it then fails to parse, that is a typo and not text."""
    return bool(_JSON_OBJECT.match(word))


def indexed_columns(indexes: Iterable[Index]) -> list[IndexColumn]:
    """Of two with one name the later counts. So an int comes last, as a float index takes it."""
    columns = [column for index in indexes for column in index.columns]
    return sorted(columns, key=lambda column: column.type == "int")


def parse_fields(
    words: Sequence[str], files: Sequence[str] = (), indexes: Iterable[Index] = ()
) -> dict[str, Any]:
    """Read `name=text`, `name:=json` and JSON objects, and `name=PATH` for files.

    Text for a field that is indexed is read as the index's type.
    """
    typed = {column.name: column for column in indexed_columns(indexes)}
    if len(words) == 1 and "=" not in words[0] and not is_json_object(words[0]):
        words = [f"value={words[0]}"]
    pairs = [pair for word in words for pair in _pairs(word, typed)]
    return _once_each([*pairs, *map(_file_field, files)])


def parse_additions(words: Sequence[str]) -> dict[str, Any]:
    return _once_each(map(_addition, words))


def parse_filter(word: str) -> Condition:
    match = _FILTER.fullmatch(word)
    if not match:
        raise InvalidRequest(
            f"{reprlib.repr(word)} is not a filter: write a field, one of = != < <= > >=, "
            "and a value, in quotes, such as 'price<50'"
        )
    name, operator, text = match[1].strip(), match[3].replace("==", "="), match[4]
    readings = []
    for kind in TYPE_NAMES.values():
        with suppress(InvalidRequest):
            readings.append(Value.of(parse_text(kind, text), name))
    compare = Compare(operator.lstrip("!"), FieldPath.parse(name), tuple(readings))  # type: ignore[arg-type]
    return ~compare if operator == "!=" else compare


def _pairs(word: str, typed: Mapping[str, IndexColumn]) -> Iterator[tuple[str, Any]]:
    if is_json_object(word):
        fields = load_json(word)
        if not isinstance(fields, dict):
            raise InvalidRequest(
                f"{reprlib.repr(word)} is one value: give it a name, as name:=json"
            )
        yield from fields.items()
        return
    name, text = _split(word, "name=text, name:=json or a JSON object")
    if not name.endswith(":"):
        yield name, field_value(typed[name], text) if name in typed else text
        return
    try:
        yield name[:-1], load_json(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"field {name[:-1]!r}: {error}") from None


def _file_field(word: str) -> tuple[str, bytes]:
    name, path = _split(word, "name=PATH")
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(ROW_BYTES_MAX + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    if len(content) > ROW_BYTES_MAX:
        raise InvalidRequest(f"{path} is past the row limit of 1 MiB")
    return name, content


def _addition(word: str) -> tuple[str, Any]:
    name, text = _split(word, "name=number")
    if not re.fullmatch(r"[+-]?([0-9]{1,30}\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?", text):
        raise InvalidRequest(f"cannot add {reprlib.repr(text)} to {name!r}: it is not a number")
    return name.removesuffix(":"), int(text) if text.lstrip("+-").isdigit() else float(text)


def _split(word: str, form: str) -> tuple[str, str]:
    name, equals, text = word.partition("=")
    if not equals or name in ("", ":"):
        raise InvalidRequest(f"{reprlib.repr(word)} is not {form}")
    return name, text


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise InvalidRequest(f"field {name!r} is given twice")
        fields[name] = value
    return fields
