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
from shardkv_cli.values import bare_numbers, load_json, read_number
from shardkv_proto.encoding.decimals import exact_decimal
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX, INT_MIN, NESTING_MAX

_TYPED_PATHS_MAX = 1_000
_LONG_NUMBER = re.compile(r"[:,\[][\s-]*+((?>\d+\.?\d*)(?:[eE][-+]?0*\d{1,4}|(?<=[\d.]{17})))")
_FILLED = re.compile(r"[^\s,\[\]]")  # What is not between items.
_skim = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode


class JsonLinesReader:
    heading = ""
    _piece_characters = 0  # Whole lines.

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._fields = TypedFields(options, self._objects)
        self.notes: list[str] = []
        self._number: Callable[[str], Any] = float  # The fastest, while it loses nothing.
        found = self._find_long_numbers()
        self.types = options.known | found
        # Paths, such as order.total, at which floats become decimals, or all numbers text.
        self._decimals = {path for path, kind in self.types.items() if kind == "decimal"}
        self._texts = found.keys() - self._decimals

    def records(self, activity: str = "") -> Records:
        with self._source.lines(activity, self._piece_characters) as lines:
            yield from islice(self._split(lines), self._options.rows_max)

    def row(self, record: str) -> dict[str, Any]:
        row = self._load(record)
        if self._decimals or self._texts:
            for path, holder, name, digits in bare_numbers(row, self._load(record, str)):
                if path in self._texts:
                    holder[name] = digits
                elif path in self._decimals and type(holder[name]) is float:
                    holder[name] = Decimal(digits)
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
        return re.sub(r"[\r\n]\s*", " ", record.strip()) + "\n"

    def _split(self, lines: Iterator[str]) -> Records:
        return ((f"line {n}", line) for n, line in enumerate(lines, 1) if not line.isspace())

    def _objects(self) -> Iterator[dict[str, Any]]:
        for _, record in self.records():
            with suppress(InvalidRequest):
                yield self._load(record)

    def _find_long_numbers(self) -> dict[str, str]:
        """One number that a float would round gives its path a type for the whole file."""
        found: dict[str, str] = {}
        for place, record in self.records("reading"):
            if Decimal not in map(type, map(read_number, _LONG_NUMBER.findall(record))):
                continue
            self._number = read_number
            with suppress(InvalidRequest):
                row = self._load(record)
                for path, holder, name, digits in bare_numbers(row, self._load(record, str)):
                    is_open = path not in self._options.known and found.get(path) != "str"
                    if type(holder[name]) is Decimal and is_open and len(found) < _TYPED_PATHS_MAX:
                        found[path] = _type_for(digits)
                        if found[path] == "str":
                            self.notes.append(
                                f"{place}, field {path!r} has {reprlib.repr(digits)}, which no "
                                "float or decimal holds: the field's numbers are kept as text"
                            )
        return found

    def _load(self, record: str, number: Callable[[str], Any] | None = None) -> dict[str, Any]:
        row = load_object(record, number or self._number)
        # An item from DynamoDB. Any other row has a key, and a key is never a mapping.
        if len(row) == 1 and isinstance(row.get("Item"), dict):
            row = _attribute("Item", {"M": row["Item"]})
        return self._options.with_key_names(row)


def load_object(record: str, number: Callable[[str], Any], what: str = "a row") -> dict[str, Any]:
    start = record.lstrip()[:20].strip()
    if start.startswith(("//", "/*", "#", "```")):
        raise InvalidRequest("JSON has no comments or code fences: remove the line")
    if not start.startswith("{"):
        raise InvalidRequest(f"{what} is a JSON object, but this starts with {start!r}")
    found = load_json(record.rstrip().removesuffix(","), number)
    if not isinstance(found, dict):
        raise InvalidRequest(f"it holds one tagged value, not {what}")
    return found


def _type_for(digits: str) -> str:
    """Of a number that neither a float nor an int holds."""
    try:
        exact_decimal(digits)
    except ValueError:
        return "str"
    return "decimal"


def _attribute(name: str, value: Any) -> Any:
    """One of DynamoDB's, which is a mapping from the name of its type."""
    with suppress(ValueError, AttributeError, RecursionError):
        [pair] = value.items()
        match pair:
            case ("S", str(same)) | ("BOOL", bool(same)):
                return same
            case "NULL", True:
                return None
            case "N", str(text):
                number = exact_decimal(text)
                return int(number) if INT_MIN <= number == int(number) <= INT_MAX else number
            case "B", str(text):
                return b64decode(text, validate=True)
            case "SS" | "NS" | "BS" as kind, list(items):
                return {_attribute(name, {kind[0]: item}) for item in items}
            case "L", list(items):
                return [_attribute(name, item) for item in items]
            case "M", dict(items):
                return {name: _attribute(name, item) for name, item in items.items()}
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
            wanted = 2 * len(text) + self._piece_characters  # So that no value is skimmed often.
        if depth + text.count("[") != text.count("]"):
            raise self._source.problem(line + text.count("\n"), "the array is cut short")
