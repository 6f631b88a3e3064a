"""What a shell cannot learn from the commands themselves: the names of tables."""

import click

from shardkv_proto.errors import Error

_TIMEOUT_SECONDS = 1  # Someone is waiting at a prompt.


def table_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    """None if the cluster does not answer, since an error would spoil the line being typed."""
    import shardkv

    try:
        with shardkv.connect(ctx.params.get("cluster"), timeout=_TIMEOUT_SECONDS) as db:
            return sorted(table.name for table in db.tables() if table.name.startswith(begun))
    except Error:
        return []


table_argument = click.argument("name", metavar="TABLE", shell_complete=table_names)
