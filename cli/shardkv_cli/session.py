"""What every command that talks to a cluster shares: its options, its client and its output."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, wraps
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from shardkv_cli.terminal import Number, counted, is_terminal, note, print_fields, print_table
from shardkv_cli.values import as_text, dump_json, row_for_json
from shardkv_proto.encoding.schema import Schema

if TYPE_CHECKING:
    from shardkv import Database, Snapshot, Table
    from shardkv_cli.moments import Moment

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

DEFAULT_TIMEOUT_SECONDS = 10
_SCREEN_ROWS = 500  # Aligned together, so that a long scan streams.
_NEGATIVE_NUMBER = re.compile(r"-(\.?[0-9]|inf(inity)?$)", re.IGNORECASE)


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class KeyCommand(click.Command):
    """Takes `-5` for an argument, while `--mistyped` stays an error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {
            flag
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            for flag in option.opts
        }
        options: list[str] = []
        arguments: list[str] = []
        words = iter(args)
        for word in words:
            if word == "--":
                arguments += words
            elif word in valued:
                if (value := next(words, None)) is not None:
                    options += [word, value]
                elif not ctx.resilient_parsing:  # Otherwise a shell is completing the value.
                    ctx.fail(f"Option {word!r} requires an argument.")
            elif word.startswith("-") and word != "-" and not _NEGATIVE_NUMBER.match(word):
                options.append(word)
            else:
                arguments.append(word)
        return super().parse_args(ctx, [*options, "--", *arguments])


@dataclass
class Session:
    cluster: str | None
    json: bool
    timeout: float | None
    route: Any

    @cached_property
    def db(self) -> Database:
        import shardkv

        client = shardkv.connect(self.cluster, **self.settings)
        return click.get_current_context().with_resource(client)

    def current_table(self, name: str) -> Table:
        """For a command that goes by its settings. A first map may lack the last command's work."""
        found = (table for table in self.db.tables() if table.name == name)
        return next(found, None) or self.db.table(name)

    def snapshot(self, table: str, at: Moment | None) -> Snapshot:
        """It lasts until the command ends."""
        return click.get_current_context().with_resource(self.db.snapshot(table, at=at))

    @property
    def settings(self) -> dict[str, Any]:
        return {"timeout": self.timeout or DEFAULT_TIMEOUT_SECONDS, "route": self.route}

    @property
    def rows_as_json(self) -> bool:
        return self.json or not is_terminal()

    def print_rows(self, schema: Schema, rows: Iterable[Mapping[str, Any]]) -> None:
        if self.rows_as_json:
            for row in rows:
                print_json(row_for_json(schema, row))
            return
        rows, count = iter(rows), 0
        hidden: dict[str, None] = {}
        while screen := list(islice(rows, _SCREEN_ROWS)):
            present = dict.fromkeys(name for row in screen for name in row)
            names = list({name: None for name in schema.names if name in present} | present)
            cells = [[_cell(row[name]) if name in row else "" for name in names] for row in screen]
            hidden |= dict.fromkeys(names[print_table(names, cells, fit=True) :])
            count += len(screen)
        rest = f"; no room for {', '.join(hidden)} (use --fields or --json)" if hidden else ""
        note(counted(count, "row") + rest)


def print_json(value: Any) -> None:
    print(dump_json(value))


def print_row(row: Mapping[str, Any]) -> None:
    print_fields({name: as_text(value) for name, value in row.items()})


def _cell(value: Any) -> str:
    return Number(as_text(value)) if type(value) in (int, float, Decimal) else as_text(value)


def _seconds(ctx: click.Context, param: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise click.BadParameter("give a number of seconds above 0.")
    return seconds


json_option = click.option("--json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
cluster_option = click.option(
    "--cluster",
    metavar="HOST:PORT[,...]",
    help="Any routers or nodes.  [default: $SHARDKV_CLUSTER, or 127.0.0.1:7400]",
)


def with_session(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options, and pass them to the command as its first argument."""

    @together(
        cluster_option,
        json_option,
        click.option(
            "--timeout",
            type=float,
            metavar="SECONDS",
            callback=_seconds,
            help=f"For each request, retries included.  [default: {DEFAULT_TIMEOUT_SECONDS}]",
        ),
        click.option(
            "--route",
            type=click.Choice(["direct", "router", "any"]),
            default="direct",
            help="Straight to a row's node (default), through a router, or through --cluster.",
        ),
    )
    @wraps(command)
    def run(
        cluster: str | None, json: bool, timeout: float | None, route: str, **rest: Any
    ) -> None:
        command(Session(cluster, json, timeout, route), **rest)

    return run
