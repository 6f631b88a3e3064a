"""`changes`: the change feed."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from shardkv import Change, Row
from shardkv.internal.history.cursors import looks_like_cursor
from shardkv_cli.completion import table_names
from shardkv_cli.moments import Moment, parse_moment
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import note, printable
from shardkv_cli.values import describe_key, dump_json, plain, row_for_json, tagged
from shardkv_proto.errors import HistoryGone, InvalidRequest

_POLL_SECONDS = 1.0
_STOPPING = (signal.SIGINT, signal.SIGTERM)


def _since(ctx: click.Context, param: click.Parameter, text: str | None) -> Moment | str | None:
    if text is None:
        return None
    if looks_like_cursor(text.strip()):
        return text.strip()
    try:
        return parse_moment(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error}; or else a cursor that this command printed") from None


@click.command()
@click.argument("names", metavar="TABLE...", nargs=-1, required=True, shell_complete=table_names)
@click.option(
    "--since",
    metavar="TIME|CURSOR",
    callback=_since,
    help="ISO 8601, 5m for five minutes ago, a version, or a cursor.  [default: now]",
)
@click.option("--follow", "-f", is_flag=True, help="Wait for more, until Ctrl-C.")
@with_session
def changes(
    session: Session, names: tuple[str, ...], since: Moment | str | None, follow: bool
) -> None:
    """Print the changes to tables, in order.

    Each has the row before and after. When it stops, it prints on stderr the cursor to go on from.

    \b
    Examples:
      shardkv changes orders --since 5m
      shardkv changes orders stock --follow --json
    """
    show = _print_for_json if session.rows_as_json else _print_line
    with session.db.changes(*names, since=since, follow=follow) as feed:
        cursor, has_shown = feed.cursor, False
        try:
            with _handling(signal.default_int_handler):
                while not feed.ended:
                    batch = feed.poll(_POLL_SECONDS)
                    with _uninterrupted():  # So that the cursor is that of the last line printed.
                        for change in batch:
                            show(change)
                        sys.stdout.flush()
                        cursor, has_shown = feed.cursor, has_shown or bool(batch)
        except (BrokenPipeError, HistoryGone):  # No cursor would help.
            raise
        except BaseException:
            note(f"to go on: --since {cursor}")
            raise
    if not has_shown:
        note("no changes" if since else "no changes yet: --since 5m looks back, and --follow waits")
    note(f"to go on: --since {cursor}")


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    before = [signal.signal(number, handler) for number in _STOPPING]
    try:
        yield
    finally:
        for number, earlier in zip(_STOPPING, before, strict=True):
            signal.signal(number, earlier)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect after the block. A second one, as on a full pipe, does at once."""
    is_interrupted = False

    def put_off(*_: object) -> None:
        nonlocal is_interrupted
        if is_interrupted:
            raise KeyboardInterrupt
        is_interrupted = True

    with _handling(put_off):
        yield
    if is_interrupted:
        raise KeyboardInterrupt


def _print_for_json(change: Change) -> None:
    schema = change.schema
    print_json(
        {
            "table": change.table,
            "key": dict(zip(schema.names, map(plain, change.key), strict=True)),
            "kind": change.kind,
            "old": change.old and row_for_json(schema, change.old),
            "new": change.new and row_for_json(schema, change.new),
            "expires_at": change.new and plain(change.new.expires_at),
            "version": change.version,
            "time": plain(change.time),
            "ends_version": change.ends_version,
            "cursor": change.cursor,
        }
    )


def _print_line(change: Change) -> None:
    old, new = (_fields(row, change.schema.names) for row in (change.old, change.new))
    if change.kind == "update":
        fields = [
            f"{name}: {old.get(name, '(none)')} -> {new.get(name, '(none)')}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
    else:
        fields = [f"{name}: {value}" for name, value in (old | new).items()]
    time = change.time.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    row = f"{change.table} ({describe_key(change.key)})"
    print(printable(f"{time}  {change.kind}  {row}  {', '.join(fields)}".rstrip()))


def _fields(row: Row | None, key: list[str]) -> dict[str, str]:
    return {name: dump_json(tagged(v)) for name, v in (row or {}).items() if name not in key}
