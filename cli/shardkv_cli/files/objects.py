"""JSON: an object on each line, an array of objects, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from shardkv_cli.files.cells.columns import TypedFields
from shardkv_cli.files.readers import ReadOptions, Records
from shardkv_cli.files.source import LINE_CHARACTERS_MAX, TOO_LONG, Source
from shardkv_cli.values import load_json
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import NESTING_MAX

_PIECE_CHARACTERS = 1 << 16
_SPACE = re.compile(r"\s*")
_LINE_BREAK = re.compile(r"[\r\n]\s*")
_skim = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode


class JsonLinesReader:
    heading = ""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._fields = TypedFields(options, self._objects)
        self.types = options.known
        self.notes: list[str] = []

    def records(self, activity: str = "") -> Records:
        with closing(self._all_records(activity)) as records:
            yield from islice(records, self._options.rows_max)

    def row(self, record: str) -> dict[str, Any]:
        row = self._fields.apply(_load_object(record))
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

    def _all_records(self, activity: str) -> Records:
        with self._source.lines(activity) as lines:
            for number, line in enumerate(lines, 1):
                if not line.isspace():
                    yield f"line {number}", line

    def _objects(self) -> Iterator[dict[str, Any]]:
        for _, record in self.records():
            with suppress(InvalidRequest):
                yield _load_object(record)


def _load_object(record: str) -> dict[str, Any]:
    start = record.lstrip()
    if start.startswith(("//", "/*", "#", "```")):
        raise InvalidRequest("JSON has no comments or code fences: remove the line")
    if not start.startswith("{"):
        raise InvalidRequest(f"a row is a JSON object, but this starts with {start[:20].strip()!r}")
    row = load_json(record.rstrip().removesuffix(","))
    if not isinstance(row, dict):
        raise InvalidRequest("it holds one tagged value, not a row")
    return row


class JsonStreamReader(JsonLinesReader):
    """Finds where each object ends, whatever the lines, holding only one at a time."""

    def _all_records(self, activity: str) -> Records:
        with self._source.lines(activity, _PIECE_CHARACTERS) as pieces:
            stream, count = _Stream(self._source, pieces), 0
            while stream.peek():
                in_array = stream.take("[")
                while not (in_array and stream.take("]")):
                    if not stream.peek():
                        raise self._source.problem(stream.line, "the array is cut short")
                    count += 1
                    yield f"line {stream.line} (item {count})", stream.value()
                    if not in_array:
                        break
                    if not stream.take(",") and stream.peek() not in ("]", ""):
                        raise self._source.problem(stream.line, "a comma is missing between items")


class _Stream:
    def __init__(self, source: Source, pieces: Iterator[str]) -> None:
        self.line = 1
        self._source = source
        self._pieces = pieces
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> str:
        while True:
            try:
                end = _skim(self._text, self._at)[1]
                if end < len(self._text) or not self._extend():  # A number may go on.
                    return self._advance(end)
            except json.JSONDecodeError as error:
                long = len(self._text) - self._at > LINE_CHARACTERS_MAX
                if long or not self._extend():
                    self._advance(error.pos)
                    reason = f"not valid JSON: {error.msg.removesuffix(' at')}"
                    raise self._source.problem(
                        self.line, f"{reason}, or {TOO_LONG}" if long else reason
                    ) from None
            except RecursionError:
                reason = f"the JSON is past the nesting limit of {NESTING_MAX}"
                raise self._source.problem(self.line, reason) from None

    def _advance(self, end: int) -> str:
        passed, self._at = self._text[self._at : end], end
        self.line += passed.count("\n")
        return passed

    def _extend(self) -> bool:
        """At least double what is held, so that a long value is skimmed only a few times."""
        more, wanted = [], max(len(self._text) - self._at, _PIECE_CHARACTERS)
        while wanted > 0 and (piece := next(self._pieces, "")):
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._text, self._at = self._text[self._at :] + "".join(more), 0
        return bool(more)
