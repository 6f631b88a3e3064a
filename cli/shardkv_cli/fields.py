"""A row's fields, as they are typed on a command line."""

import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from shardkv_cli.values import bare_numbers, dump_json, field_value, load_json
from shardkv_proto.encoding.indexes import Index, IndexColumn
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import ROW_BYTES_MAX

_JSON_OBJECT = re.compile(r"""\s*\{\s*["'}]""")
_URL = re.compile(r"[^=]*(://|\?[^=:]+=)")
_BASE64 = re.compile(r"[\w+/-]+=+", re.ASCII)  # Or base32. Both are padded to fours.
_NO_NAME = re.compile(r"""[/?&<>"'{}+;,*|\n]|^\s|\s$""")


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
    for word in words:
        if _may_be_value(word, is_alone=len(words) == 1):
            name = dump_json(word.partition("=")[0])
            raise InvalidRequest(
                f"{reprlib.repr(word)} may be a value, or name=text: put value= before it, "
                f"or write the field as JSON, as in '{{{name[:50]}: \"\"}}'"
            )
    typed = {column.name: column for column in indexed_columns(indexes)}
    pairs = [pair for word in with_names(words) for pair in parse_word(word, typed.get)]
    return once_each([*pairs, *map(file_field, files)])


def _may_be_value(word: str, *, is_alone: bool) -> bool:
    """Whether its `=` looks like part of a URL, of base64 or, if it stands alone, of other text."""
    name, equals, _ = word.partition("=")
    if not equals or is_json_object(word) or name.endswith(":"):
        return False
    if _BASE64.fullmatch(word) and len(word) % 4 == 0:
        is_wordlike = re.fullmatch(r"([a-z_-]+[0-9]*|[A-Z_]+|[A-Z]?([a-z]{2,}[A-Z]?)++)=", word)
        return is_alone or not is_wordlike
    return bool(_URL.match(word) or (is_alone and _NO_NAME.search(name)))


def with_names(words: Sequence[str]) -> Sequence[str]:
    """A word that stands alone is the field `value`."""
    is_value = len(words) == 1 and "=" not in words[0] and not is_json_object(words[0])
    return [f"value={words[0]}"] if is_value else words


def parse_word(
    word: str, column_of: Callable[[str], IndexColumn | None]
) -> Iterator[tuple[str, Any]]:
    if is_json_object(word):
        fields = load_json(word)
        if not isinstance(fields, dict):
            raise InvalidRequest(
                f"{reprlib.repr(word)} is one value: give it a name, as name:=json"
            )
        yield from with_decimals(fields, load_json(word, str), column_of).items()
        return
    name, text = split_word(word, "name=text, name:=json or a JSON object")
    if not name.endswith(":"):
        yield name, field_value(column, text) if (column := column_of(name)) else text
        return
    try:
        fields, written = {name[:-1]: load_json(text)}, {name[:-1]: load_json(text, str)}
    except InvalidRequest as error:
        raise InvalidRequest(f"field {name[:-1]!r}: {error}") from None
    yield from with_decimals(fields, written, column_of).items()


def with_decimals(
    fields: dict[str, Any], written: dict[str, Any], column_of: Callable[[str], IndexColumn | None]
) -> dict[str, Any]:
    """As on import, JSON's 19.90 is a decimal where an index wants one."""
    for path, holder, place, digits in bare_numbers(fields, written):
        column = column_of(path) if type(holder[place]) is float else None
        if column and column.type == "decimal":
            holder[place] = Decimal(digits)
    return fields


def file_field(word: str) -> tuple[str, bytes]:
    name, path = split_word(word, "name=PATH")
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(ROW_BYTES_MAX + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    if len(content) > ROW_BYTES_MAX:
        raise InvalidRequest(f"{path} is past the row limit of 1 MiB")
    return name, content


def split_word(word: str, form: str) -> tuple[str, str]:
    name, equals, text = word.partition("=")
    if not equals or name in ("", ":"):
        raise InvalidRequest(f"{reprlib.repr(word)} is not {form}")
    return name, text


def once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise InvalidRequest(f"field {name!r} is given twice")
        fields[name] = value
    return fields
