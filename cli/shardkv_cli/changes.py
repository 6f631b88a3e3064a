"""The options of `update`, as the client's arguments."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from shardkv.expressions import Amount, F
from shardkv_cli.fields import (
    file_field,
    indexed_columns,
    is_json_object,
    once_each,
    parse_word,
    split_word,
    with_decimals,
    with_names,
)
from shardkv_cli.filters.checks import Check
from shardkv_cli.filters.comparisons import element_checks
from shardkv_cli.values import read_number
from shardkv_proto.encoding.decimals import exact_decimal
from shardkv_proto.encoding.indexes import Index, IndexColumn
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.paths import Path

OPTIONS = ("set", "files", "default", "add", "append", "discard", "remove")

_NUMBER = re.compile(r"[+-]?([0-9]{1,38}\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_PLACE = re.compile(r"\[-?[0-9]+\]")


def parse_changes(
    words: Mapping[str, Sequence[str]], indexes: Iterable[Index] = ()
) -> tuple[dict[str, Any], list[Check]]:
    """`words` has those of each of `OPTIONS`. The checks are for the row that is to change."""
    reader = _Reader(indexes)
    files = [(Path.parse(name), content) for name, content in map(file_field, words["files"])]
    discards = reader.items(words["discard"])
    changes = {
        "set": [*reader.values(with_names(words["set"])), *files],
        "default": reader.values(words["default"]),
        "add": map(reader.addition, words["add"]),
        "append": reader.items(words["append"]).items(),
        "discard": [(path, _set_of(path, items)) for path, items in discards.items()],
    }
    checks = [
        check
        for path, items in discards.items()
        if type(item := next(iter(items), None)) is str
        for check in element_checks(path, item, f"write --discard {path}:={item}")
    ]
    arguments: dict[str, Any] = {"remove": words["remove"]}
    for option, pairs in changes.items():
        given = list(pairs)
        once_each((str(path), value) for path, value in given)
        arguments[option] = {F(path): value for path, value in given}
    return arguments, checks


def json_changes(
    given: Mapping[str, Any], written: Mapping[str, Any], indexes: Iterable[Index]
) -> dict[str, Any]:
    """Those of an update's options that JSON cannot give as they are: decimals and sets.

    `written` is the same JSON, loaded with `str`.
    """
    column_of, changes = _Reader(indexes).column, {}
    for option in given.keys() & {"set", "default", "append"}:
        changes[option] = with_decimals(given[option], written[option], column_of)
    for option in given.keys() & {"add", "discard"}:
        changes[option] = values = dict(given[option])
        for name, value in values.items():
            digits = written[option][name]
            if isinstance(value, list):
                values[name] = _set_of(Path.parse(name), value)
            elif option == "add" and type(value) in (int, float) and _NUMBER.fullmatch(str(digits)):
                values[name] = _amount(str(digits), column_of(name))
    return changes


class _Reader:
    """Reads text as the type that an index gives its field."""

    def __init__(self, indexes: Iterable[Index]) -> None:
        self._columns = {column.name: column for column in indexed_columns(indexes)}

    def column(self, name: str) -> IndexColumn | None:
        """An index on `items[].price` covers `items[0].price`."""
        return self._columns.get(name) or self._columns.get(_PLACE.sub("[]", name))

    def _item_column(self, name: str) -> IndexColumn | None:
        """One item may come with or without its list, so `items.price` is `items[].price` too."""
        if column := self.column(f"{name}[]"):
            return column
        bare = _PLACE.sub("", name).replace("[]", "")
        over_lists = [column for column in self._columns.values() if "[]" in column.name]
        return next((c for c in over_lists if c.name.replace("[]", "") == bare), None)

    def values(self, words: Iterable[str], of_items: bool = False) -> Iterator[tuple[Path, Any]]:
        """The names in a JSON object are exact, and others may be paths."""
        for word in words:
            for name, value in parse_word(word, self._item_column if of_items else self.column):
                yield Path((name,)) if is_json_object(word) else Path.parse(name), value

    def items(self, words: Iterable[str]) -> dict[Path, list[Any]]:
        """Each word gives one, or a JSON list of them."""
        found: dict[Path, list[Any]] = defaultdict(list)
        for path, value in self.values(words, of_items=True):
            is_several = isinstance(value, list | set)
            found[path] += (
                (sorted(value) if type(value) is set else value) if is_several else [value]
            )
        return found

    def addition(self, word: str) -> tuple[Path, Any]:
        name, text = split_word(word, "name=number")
        path = Path.parse(name.removesuffix(":"))
        if _NUMBER.fullmatch(text):
            return path, _amount(text, self.column(str(path)))
        if not name.endswith(":"):
            raise InvalidRequest(
                f"cannot add {reprlib.repr(text)} to {name!r}: it is not a number; "
                f"to add text to a set, write --add '{name}:=[\"text\"]'"
            )
        [(_, value)] = self.values([word])
        return path, _set_of(path, value) if isinstance(value, list) else value


def _amount(text: str, column: IndexColumn | None) -> Any:
    """A field that is missing becomes the first reading."""
    is_decimal = column is not None and column.type == "decimal"
    if text.lstrip("+-").isdigit() and not is_decimal:
        return int(text)
    readings: list[float | Decimal] = [float(text)]
    with suppress(ValueError):
        is_first = is_decimal or (column is None and type(read_number(text)) is Decimal)
        readings.insert(0 if is_first else 1, exact_decimal(text))
    return Amount(*readings)


def _set_of(path: Path, items: list[Any]) -> set[Any]:
    if any(isinstance(item, bool | list | dict | set) for item in items):
        raise InvalidRequest(
            f"field {str(path)!r}: a set holds numbers, text, bytes, timestamps or uuids"
        )
    return set(items)
