"""What a shell cannot learn from the commands themselves: the names of tables and indexes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from shardkv_proto.errors import Error

if TYPE_CHECKING:
    from shardkv import Database

_TIMEOUT_SECONDS = 1  # Someone is waiting at a prompt.


def table_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return _names(ctx, begun, lambda db: [table.name for table in db.tables()])


def index_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return _names(ctx, begun, lambda db: [i.name for i in db.table(ctx.params["name"]).indexes()])


def _names(ctx: click.Context, begun: str, listing: Callable[[Database], list[str]]) -> list[str]:
    """None if the cluster does not answer, since an error would spoil the line being typed."""
    import shardkv

    try:
        with shardkv.connect(ctx.params.get("cluster"), timeout=_TIMEOUT_SECONDS) as db:
            return sorted(name for name in listing(db) if name.startswith(begun))
    except Error:
        return []


table_argument = click.argument("name", metavar="TABLE", shell_complete=table_names)
