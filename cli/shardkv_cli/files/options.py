"""The options of every command that reads rows from a file."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from shardkv_cli.files.cells import dates, numbers
from shardkv_cli.files.dialects import QUOTINGS
from shardkv_cli.files.formats import FORMATS
from shardkv_cli.files.readers import ReadOptions, folded
from shardkv_cli.session import together
from shardkv_proto.encoding.text import TYPE_NAMES
from shardkv_proto.errors import InvalidRequest


def _one_character(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    text = "\t" if text in (r"\t", "tab") else text
    if text is not None and (len(text) != 1 or text in '"\r\n\\'):
        raise click.BadParameter("give one character, such as ';'.")
    return text


# `read_options` takes all of them but the encoding.
file_options = together(
    click.option("--type", "types", multiple=True, metavar="name:type", help="A column's type."),
    click.option("--null", "nulls", multiple=True, metavar="TEXT", help="Read this cell as null."),
    click.option("--format", type=click.Choice(FORMATS), help="[default: by name or content]"),
    click.option("--encoding", default="utf-8", metavar="NAME", help="[default: UTF-8]"),
    click.option("--decimal", type=click.Choice(numbers.MARKS), help="The decimal mark."),
    click.option(
        "--dates",
        type=click.Choice([*dates.ORDERS, *dates.COUNTS]),
        multiple=True,
        help="How to read 03/04/2024, or a time that is a bare number.",
    ),
    click.option("--delimiter", metavar="C", callback=_one_character, help="What separates cells."),
    click.option(
        "--quoting",
        type=click.Choice(list(QUOTINGS)),
        help='A quote in a cell is "" (default), \\" or ordinary, or the file is from COPY.',
    ),
    click.option("--header-line", type=click.IntRange(1), metavar="N", help="Where the header is."),
    click.option(
        "--footer-rows", type=click.IntRange(0, 1000), metavar="N", help="Skip the last N rows."
    ),
    click.option("--trim", is_flag=True, help="Remove spaces around text cells."),
    click.option(
        "--verbatim/--unguard", default=None, help="Keep the ' of a cell like '007, or take it off."
    ),
)


def read_options(
    keys: Mapping[str, str],
    indexed: Mapping[str, str],
    *,
    types: Sequence[str],
    nulls: Sequence[str],
    **rest: Any,
) -> ReadOptions:
    fixed, given, kinds = {**indexed, **keys}, {}, TYPE_NAMES.values()
    for word in types:
        column, _, kind = word.rpartition(":")
        if not column or kind not in kinds:
            raise InvalidRequest(f"{word!r} is not name:type, with one of {', '.join(kinds)}")
        if column not in fixed:
            column = next((name for name in fixed if folded(name) == folded(column)), column)
        if fixed.get(column, kind) != kind:
            owner = "table" if column in keys else "index"
            raise InvalidRequest(f"column {column!r} has the {owner}'s type, {fixed[column]}")
        given[column] = kind
    return ReadOptions(keys=keys, indexed=indexed, types=given, nulls=frozenset(nulls), **rest)
