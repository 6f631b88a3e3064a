"""JSON: an object on each line, an array of objects, or indented objects one after another."""

import json
import re
import reprlib
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from shardkv_cli.files.cells.columns import TypedFields
from shardkv_cli.files.readers import ReadOptions, Records
from shardkv_cli.files.source import LINE_CHARACTERS_MAX, TOO_LONG, Source
from shardkv_cli.values import load_json, read_number
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX, INT_MIN, NESTING_MAX
from shardkv_proto.text import parse_text

_DECIMAL_FIELDS_MAX = 1_000
_LONG_NUMBER = re.compile(r"[:,\[]\s*-?([0-9.]+[eE][-+]?[0-9]+|[0-9.]{16,})")
_FILLED = re.compile(r"[^\s,\[\]]")  # What is not between items.
_LINE_BREAK = re.compile(r"[\r\n]\s*")
_skim = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode


class JsonLinesReader:
    heading = ""
    _piece_characters = 0  # Whole lines.

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._fields = TypedFields(options, self._objects)
        self.types = options.known
        self.notes: list[str] = []
        # Paths, such as order.total, at which every number with a fraction is a decimal.
        self._decimals = {name for name, kind in options.known.items() if kind == "decimal"}
        for place, record in self.records("reading"):
            with suppress(InvalidRequest, ArithmeticError, ValueError):
                if Decimal in map(type, map(read_number, _LONG_NUMBER.findall(record))):
                    self._find_decimals(place, record)

    def records(self, activity: str = "") -> Records:
        with self._source.lines(activity, self._piece_characters) as lines:
            yield from islice(self._split(lines), self._options.rows_max)

    def row(self, record: str) -> dict[str, Any]:
        row = self._load(record)
        if self._decimals:
            for path, holder, name, exact in _differences(row, self._load(record, Decimal)):
                if path in self._decimals:
                    holder[name] = exact
        row = self._fields.apply(row)
        if not row.keys() >= self._options.keys.keys():
            for name, value in row.items():
                if isinstance(value, list) and value and isinstance(value[0], dict):
                    raise InvalidRequest(
                        f"the object lacks the key; if the rows are in its field {name!r}, "
                        f"pipe them in with `jq '.{json.dumps(name)}'`"
                    )
        return row

    def text(self, record: str) -> str:
        return _LINE_BREAK.sub(" ", record.strip()) + "\n"

    def _split(self, lines: Iterator[str]) -> Records:
        return ((f"line {n}", line) for n, line in enumerate(lines, 1) if not line.isspace())

    def _objects(self) -> Iterator[dict[str, Any]]:
        for _, record in self.records():
            with suppress(InvalidRequest):
                yield self._load(record)

    def _find_decimals(self, place: str, record: str) -> None:
        for path, *_ in _differences(self._load(record), self._load(record, float)):
            is_new = path not in self._decimals and path not in self._options.known
            if is_new and len(self._decimals) < _DECIMAL_FIELDS_MAX:
                self._decimals.add(path)
                why = f"{place} has a number that a float would round"
                self.notes = self.notes or [f"field {path!r} is decimal: {why}"]

    def _load(self, record: str, number: Callable[[str], Any] = read_number) -> dict[str, Any]:
        start = record.lstrip()[:20].strip()
        if start.startswith(("//", "/*", "#", "```")):
            raise InvalidRequest("JSON has no comments or code fences: remove the line")
        if not start.startswith("{"):
            raise InvalidRequest(f"a row is a JSON object, but this starts with {start!r}")
        row = load_json(record.rstrip().removesuffix(","), number)
        if not isinstance(row, dict):
            raise InvalidRequest("it holds one tagged value, not a row")
        # Any other row has a key, and a key is never a mapping.
        if len(row) == 1 and isinstance(row.get("Item"), dict):
            row = _item(row["Item"])
        return self._options.with_key_names(row)


def _differences(one: Any, other: Any, path: str = "") -> Iterator[tuple[str, Any, Any, Any]]:
    """Where two readings of one text differ in type: the path, the place in one, and the other."""
    for name, value in one.items() if isinstance(one, dict) else enumerate(one):
        inner = f"{path}[]" if isinstance(name, int) else f"{path}.{name}" if path else name
        if isinstance(value, dict | list):
            yield from _differences(value, other[name], inner)
        elif type(value) is not type(other[name]):
            yield inner, one, name, other[name]


def _item(attributes: dict[str, Any]) -> dict[str, Any]:
    """One of DynamoDB's, in which each value is a mapping from the name of its type."""
    return {name: _attribute(name, value) for name, value in attributes.items()}


def _attribute(name: str, value: Any) -> Any:
    with suppress(InvalidRequest, ValueError, AttributeError):
        [pair] = value.items()
        match pair:
            case ("S", str(same)) | ("BOOL", bool(same)):
                return same
            case "NULL", True:
                return None
            case "N", str(text):
                number = parse_text("decimal", text)
                return int(number) if INT_MIN <= number == int(number) <= INT_MAX else number
            case "B", str(text):
                return b64decode(text, validate=True)
            case "SS" | "NS" | "BS" as kind, list(items):
                return {_attribute(name, {kind[0]: item}) for item in items}
            case "L", list(items):
                return [_attribute(name, item) for item in items]
            case "M", dict(items):
                return _item(items)
    raise InvalidRequest(f"field {name!r}: {reprlib.repr(value)} is not a value of DynamoDB's")


class JsonStreamReader(JsonLinesReader):
    """Finds where each object ends, whatever the lines, holding only a few at a time."""

    _piece_characters = 1 << 16

    def _split(self, pieces: Iterator[str]) -> Records:
        text, wanted, line, depth, count = "", 0, 1, 0, 0
        for piece in chain(pieces, [""]):
            text += piece
            if piece and len(text) < wanted:
                continue
            at = 0
            while item := _FILLED.search(text, at):
                try:
                    end = _skim(text, item.start())[1]
                except json.JSONDecodeError as error:
                    if piece and len(text) - at <= LINE_CHARACTERS_MAX:
                        break  # The rest may be in the next piece.
                    line += text.count("\n", at, error.pos)
                    reason = error.msg.removesuffix(" at") + (f", or {TOO_LONG}" if piece else "")
                    raise self._source.problem(line, f"not valid JSON: {reason}") from None
                except RecursionError:
                    reason = f"the JSON is past the nesting limit of {NESTING_MAX}"
                    raise self._source.problem(line, reason) from None
                gap, record, at = text[at : item.start()], text[item.start() : end], end
                line += gap.count("\n")
                if depth and not gap.strip():
                    raise self._source.problem(line, "a comma is missing between items")
                depth, count = depth + gap.count("[") - gap.count("]"), count + 1
                yield f"line {line} (item {count})", record
                line += record.count("\n")
            text = text[at:]
            wanted = 2 * len(text)  # So that a long value is skimmed only a few times.
        if depth + text.count("[") != text.count("]"):
            raise self._source.problem(line + text.count("\n"), "the array is cut short")
