"""Names and unquoted text that look like syntax. Each is taken as typed if a row really has it."""

import re
import reprlib
from collections.abc import Iterator

from shardkv_cli.filters.checks import ANY_ROW, Check, Row
from shardkv_proto.encoding.text import did_you_mean
from shardkv_proto.expressions.paths import Path, quote
from shardkv_proto.expressions.tree import (
    Compare,
    Condition,
    Exists,
    IsType,
    Operator,
    Or,
    Value,
)
from shardkv_proto.limits import NAME_CHARACTERS_MAX

KEYWORD = re.compile(
    r"(?<!\S)(and|or|not|in|is|between|exists|contains|starts_with|like|where)(?!\S)", re.I
)
_NAME = re.compile(r"(?![-+.0-9]+$)[\w@#$](?:[\w -]|\.\w|\[-?[0-9]+\])*")
_PARTS_MAX = 10

_JOIN = "join whole comparisons with `and` or `or`, as in age>18 and age<65"
_LIST = "for several values, write name in (a, b) or name not in (a, b)"
_PATTERN = "there are no wildcards, so write name starts_with a, or name contains a"
_ADVICE = {
    r"^\s*['\"]": "close each quote, and follow it with `and`, `or` or nothing",
    r"^\s*([‘’“”„‚«»‹›´]|\\['\"])": "quote text with plain ' or \"",  # noqa: RUF001
    r"^\s*(`|\$\{?[a-z_]|(field|size)\s*\()": "for another field, write field(name)",
    r"^\s*[=<>~!]": "the operators are = != < <= > >=",
    r"&&|\|\||\s(and|or)(\s+not)?\s*$": _JOIN,
    r"^(?!\S*\?\S*$).*[\s,;&|][\w.\[\]]{1,99}\s?(!=|[<>=])": _JOIN,  # But not a URL's query.
    r"\s(and|or)\s.*([<>=]|\s(in\s*\(|(contains|starts_with|exists?|like|is null)\b))": _JOIN,
    r"\sor\s": _LIST,
    r"^\s*(?-i:NULL|Null|None|nil)\s*$|^\s*not\s+null\s*$": "write name=null or name!=null",
    r"^\*|\*$": _PATTERN,
    r"\s(--|#)\s|\s(limit\s+[0-9]+|order\s+by\s.*)$": "a filter has no comment, limit or order",
}
# What may part or wrap several values. Real text has these too, as in Smith, John.
_SEPARATOR = re.compile(r"\s(?:and|&)\s|[,;|]|^not\s", re.I)
_WRAPPING = " \t\r\n()[]{}'\"‘’“”\u200b\ufeff"  # noqa: RUF001


def name_checks(path: Path, advice: str = "") -> Iterator[Check]:
    """For a name without quotes, such as the 18 of 18<age, or len(tags)."""
    if not _NAME.fullmatch(name := str(path)) or KEYWORD.search(name):
        advice = advice or "a comparison starts with a field, such as age, a.b[0] or size(tags)"
        message = (
            f"found no field {quote(path)}: {advice}; if that name is meant, write field('...')"
        )
        yield Check(ANY_ROW, Exists(path), lambda row: message)


def spelling_check(path: Path, matches: Condition) -> Check:
    """For a field whose lack makes a row match, as with `!=`."""
    return Check(
        matches,
        Exists(path),
        lambda row: (
            f"no row in the range has the field {quote(path)}, so this test would match "
            f"every row: correct it or leave it out{did_you_mean(path, _paths_in(row))}"
        ),
    )


def _paths_in(mapping: Row, start: str = "") -> Iterator[str]:
    for name, value in mapping.items():
        yield start + name
        if isinstance(value, dict):
            yield from _paths_in(value, f"{start}{name}.")


def blank_check(path: Path, matches: Condition) -> Check:
    """For `name!=` or `name>`, which is what a shell makes of a variable that was never set."""
    message = f"the value for {quote(path)} is missing: if empty text is meant, write ''"
    return Check(matches, Compare("=", path, (Value.of("", path),)), lambda row: message)


def order_check(path: Path, text: str, matches: Condition) -> Check:
    """For `day<today` or `version<9`, where dates or numbers are stored as text."""
    zero, past_nine = (Value.of("0", path),), (Value.of(":", path),)
    return Check(
        matches & Compare(">=", path, zero) & Compare("<", path, past_nine),
        Or(()),
        lambda row: (
            f"{quote(path)} holds text such as {reprlib.repr(path.read(row))}, which is compared "
            f"with {reprlib.repr(text)} letter by letter: if that is meant, put it in quotes"
        ),
    )


def text_checks(
    path: Path, operator: Operator, text: str, *, negated: bool, in_list: bool
) -> Iterator[Check]:
    for doubt, advice in _doubts(path, operator, text, negated, in_list):
        exact = operator if operator in ("contains", "starts_with") else "="
        message = (
            f"found no {quote(path)} with the text {reprlib.repr(text)}: {advice}; "
            "if that text is meant, put it in quotes"
        )
        proof = Compare(exact, path, (Value.of(text, path),))
        yield Check(doubt, proof, lambda row, message=message: message)  # type: ignore[misc]


def _doubts(
    path: Path, operator: Operator, text: str, negated: bool, in_list: bool
) -> Iterator[tuple[Condition | None, str]]:
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, text[:1000], re.I | re.S):
            yield None, advice
            return
    is_order = operator[0] in "<>"
    if (is_order or negated) and _NAME.fullmatch(text) and len(text) <= NAME_CHARACTERS_MAX:
        yield IsType(path, ("str",)) & Exists(Path.parse(text)), f"write field({text})"
    if is_order and re.search(r"[<>=]|\sand\s|^null$", text, re.I):
        yield None, "null has no order" if text == "null" else _JOIN
    elif text != text.strip():  # Other types are read without the spaces.
        yield IsType(path, ("str",)), "write name=a or name = a, with no other spaces"
    elif negated and "%" in (text[:1], text[-1:]):
        yield ANY_ROW, _PATTERN
    elif not is_order:
        _, *others = re.split(r"\sand\s+(?:not\s+)?", text, maxsplit=_PARTS_MAX, flags=re.I)
        if names := [part.split()[0] for part in others if part.split()]:
            yield Or(tuple(Exists(Path.parse(name)) for name in names)), _JOIN
        if others and not negated:  # As in War and Peace. No field equals two values.
            return
        pieces = re.split(r"[\s;|]+", text) if in_list else _SEPARATOR.split(text)
        parts = [part for piece in pieces[:_PARTS_MAX] if (part := piece.strip(_WRAPPING))]
        if parts and parts != [text]:
            yield Compare(operator, path, tuple(Value.of(part, path) for part in parts)), _LIST
