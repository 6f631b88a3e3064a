"""`index create`, `list`, `drop` and `verify`, and `query`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click
import msgspec

from shardkv_cli.commands.scan import parse_scan, print_reach, print_scan, scan_options
from shardkv_cli.completion import index_names, table_argument
from shardkv_cli.session import KeyCommand, Session, print_json, together, with_session
from shardkv_cli.terminal import Number, counted, note, print_table, progress
from shardkv_cli.values import describe_key, field_value, key_value, plain
from shardkv_proto.encoding.indexes import By, Index, IndexInfo
from shardkv_proto.errors import Error, InvalidRequest, Unavailable

if TYPE_CHECKING:
    from shardkv import IndexVerification, Table

_POLL_SECONDS = 0.1
_PERCENT = 100

table_and_index = together(
    table_argument, click.argument("index_name", metavar="NAME", shell_complete=index_names)
)


@click.group()
def index() -> None:
    """Create, list, drop and verify indexes."""


@index.command()
@table_and_index
@click.option("--on", required=True, metavar="COLUMNS", help="The fields to index.")
@click.option("--local", is_flag=True, help="Keep entries with their rows: cheap writes.")
@click.option("--global", "is_global", is_flag=True, help="Keep them by value: cheap queries.")
@click.option(
    "--by",
    type=click.Choice(["range", "hash"]),
    help="With --global: place by order (default), or by a hash of the first column.",
)
@click.option(
    "--async", "asynchronous", is_flag=True, help="With --global: do not make writes wait for it."
)
@click.option("--unique", is_flag=True, help="Refuse a second row with a value. Implies --global.")
@click.option("--if-absent", "exist_ok", is_flag=True, help="Succeed if it exists, defined alike.")
@click.option("--no-wait", is_flag=True, help="Return once the build has begun.")
@with_session
def create(
    session: Session,
    name: str,
    index_name: str,
    local: bool,
    is_global: bool,
    by: By | None,
    no_wait: bool,
    **options: Any,
) -> None:
    """Create an index, and wait until it is built. The table stays in use meanwhile.

    COLUMNS are name:type or name:type:desc, separated by commas. The types are str, int, float,
    decimal, bool, bytes, timestamp and uuid. A name may be a path, such as attrs.colour, in which
    [] stands for each element of a list or set. Rows that lack the first column are left out.

    \b
    Examples:
      shardkv index create flights by_dest --on dest:str,dep_delay:int:desc --local
      shardkv index create flights by_plane --on tailnum:str --global --by hash
      shardkv index create products by_tag --on 'tags[]:str,price:decimal' --global
      shardkv index create users by_email --on email:str --unique
    """
    if local == is_global and (local or not options["unique"]):
        raise click.UsageError(
            "Give --local or --global. A local index keeps writes cheap, and a global one finds a "
            "few rows without asking every node."
        )
    if local and by:
        raise click.UsageError("--by is for --global: a local index lies with its rows.")
    table = session.db.table(name)
    made = table.create_index(
        index_name, scope="local" if local else "global", by=by or "range", wait=False, **options
    )
    if not no_wait:
        made = _watch_build(table, made)
    if session.json:
        print_json(msgspec.to_builtins(_info(table, index_name)))
    else:
        kind = "global and unique" if made.unique else made.scope
        note(f"index {index_name} of {name} is {made.state}: {kind}, {made.policy}")


def _watch_build(table: Table, index: Index) -> Index:
    with progress(f"building {index.name}", _PERCENT) as advance:
        while (index := table.index(index.name)).state == "building":
            try:
                info = _info(table, index.name)
            except Unavailable:  # The build goes on without a controller, and so does the wait.
                info = None
            if info and info.progress is not None:
                advance(round(info.progress * _PERCENT))
            time.sleep(_POLL_SECONDS)
    if index.state == "failed":
        raise InvalidRequest(index.failure)
    return index


def _info(table: Table, name: str) -> IndexInfo | None:
    return next((info for info in table.indexes() if info.name == name), None)


@index.command("list")
@table_argument
@with_session
def list_(session: Session, name: str) -> None:
    """List a table's indexes, with their progress and lag."""
    infos = session.db.table(name).indexes()
    if session.json:
        print_json(msgspec.to_builtins(infos))
    elif infos:
        print_indexes(infos)
    else:
        note(f"table {name} has no indexes; make one with `shardkv index create`")


def print_indexes(infos: Sequence[IndexInfo], *, columns: bool = True) -> None:
    rows = [
        [
            f"{info.table}/{info.name}",
            *([",".join(info.on)] if columns else []),
            f"global by {info.by}" if info.by else "local",
            "async" if info.asynchronous else "sync, unique" if info.unique else "sync",
            _state(info),
            Number(_lag(info)),
        ]
        for info in infos
    ]
    print_table(["index", *(["on"] if columns else []), "scope", "policy", "state", "lag"], rows)
    for line in sorted({info.policy for info in infos}, reverse=True):
        print(line)
    for info in infos:
        if info.problem:
            note(f"the build of {info.table}/{info.name} failed at {info.problem}")


def _state(info: IndexInfo) -> str:
    is_measured = info.state == "building" and info.progress is not None
    return f"building ({info.progress:.0%})" if is_measured else info.state


def _lag(info: IndexInfo) -> str:
    if info.scope == "local" or info.state == "failed":
        return "-"
    if info.pending is None:
        return "?"
    return f"{counted(info.pending, 'update')}, {info.lag_s:.2f} s" if info.pending else "none"


@index.command()
@table_and_index
@with_session
def drop(session: Session, name: str, index_name: str) -> None:
    """Delete an index. The table's rows stay."""
    session.db.table(name).drop_index(index_name)
    if session.json:
        print_json({"ok": True})
    else:
        note(f"dropped index {index_name} of {name}")


@index.command()
@table_and_index
@click.option("--repair", is_flag=True, help="Mend what is found, and then look again.")
@with_session
def verify(session: Session, name: str, index_name: str, repair: bool) -> None:
    """Compare an index with its table, and list what differs.

    It is safe under live writes. Exits with 1 if anything is still amiss.

    \b
    Example:
      shardkv index verify flights by_plane
    """
    result = session.db.table(name).verify_index(index_name, repair=repair)
    if session.json:
        faults = [asdict(fault) | {"key": list(map(plain, fault.key))} for fault in result.faults]
        print_json(asdict(result) | {"faults": faults})
    else:
        _print_verification(result)
    if result.unchecked and not result.faults:
        raise Error(f"the index was not checked on {', '.join(result.unchecked)}: it is not up")
    if result.duplicates:
        raise Error(f"{result.duplicates:,} rows share a unique value; change or delete them")
    if not result.ok:
        advice = "some are left after the repair" if repair else "--repair mends them"
        raise Error(
            f"{result.missing:,} entries are missing and {result.ghosts:,} are "
            f"ghosts, which match no row; {advice}"
        )


def _print_verification(result: IndexVerification) -> None:
    if result.faults:
        rows = [[fault.kind, describe_key(fault.key), fault.node or "-"] for fault in result.faults]
        print_table(["entry", "key of its row", "node"], rows)
    if result.ok and result.repaired:
        print(f"ok: repaired {counted(result.repaired, 'entry', 'entries')}")
    elif result.ok:
        print(f"ok: {counted(result.entries, 'entry', 'entries')}, none missing and no ghosts")


class _QueryCommand(KeyCommand):
    """`--within` takes all the words up to the next option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        gathering = False
        for number, word in enumerate(args):
            if word == "--":
                words += args[number:]
                break
            if gathering and not word.startswith("--") and words[-1] != "--within":
                words.append("--within")
            gathering = word == "--within" or (gathering and not word.startswith("--"))
            words.append(word)
        return super().parse_args(ctx, words)


@click.command(cls=_QueryCommand)
@table_argument
@click.argument("index_name", metavar="INDEX", shell_complete=index_names)
@click.argument("prefix", nargs=-1)
@scan_options
@click.option(
    "--within", multiple=True, metavar="HASH_KEY...", help="For a local index: one hash key's rows."
)
@click.option("--wait", is_flag=True, help="Let an async index catch up first.")
@click.option("--at", hidden=True)  # So that the client says why it is refused.
@with_session
def query(
    session: Session,
    name: str,
    index_name: str,
    prefix: list[str],
    within: list[str],
    count: bool,
    explain: bool,
    **options: Any,
) -> None:
    """Print the rows whose indexed values start with PREFIX.

    They come in the index's order. Bounds apply to its next column by value.

    \b
    Examples:
      shardkv query flights by_plane N14228
      shardkv query flights by_dest SFO --gt 60 --fields carrier,flight,dep_delay
      shardkv query flights by_dest SFO --within UA --count
    """
    table = session.db.table(name)
    columns = table.index(index_name).columns
    if len(prefix) > len(columns):
        on = ", ".join(map(str, columns))
        raise InvalidRequest(f"the index is on ({on}), but {len(prefix)} values were given")
    if within:
        typed = tuple(map(key_value, table.schema.hashed, within))
        options["within"] = (*typed, *within[len(typed) :])  # The client refuses any too many.
    read = None if explain else partial(table.query, index_name)
    request = parse_scan(columns, tuple(map(field_value, columns, prefix)), options, read)
    if explain:
        print_reach(session, table.query_explain(index_name, **request))
    elif count:
        print(table.query_count(index_name, **request))
    else:
        print_scan(session, table.schema, table.query(index_name, **request))
