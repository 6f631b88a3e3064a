"""`compact`."""

import click
import msgspec

from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import note, printable, progress
from shardkv_cli.units import format_size

_BAR_STEPS = 1_000
_HISTORY_SHARE_MIN = 0.25  # Of the file, to be worth a mention.


@click.command()
@click.argument("node")
@with_session
def compact(session: Session, node: str) -> None:
    """Shrink a node's data file, while it goes on serving.

    A node reuses the space of deleted rows, but gives it back to the disk only by this. It needs
    room for a second copy of what it still holds. `shardkv status` says when it is worth it.

    After Ctrl-C the node carries on, and the same command follows it again.

    \b
    Examples:
      shardkv compact node1
    """
    try:
        with progress(f"compacting {node}", _BAR_STEPS) as show:
            done = session.db.compact(node, progress=lambda share: show(int(share * _BAR_STEPS)))
    except KeyboardInterrupt:
        note(f"the node carries on: `shardkv compact {node}` follows it again")
        raise
    freed_bytes = done.before_bytes - done.after_bytes
    if session.json:
        print_json({**msgspec.to_builtins(done), "freed_bytes": freed_bytes})
        return
    name, before, after = printable(node), *map(format_size, (done.before_bytes, done.after_bytes))
    if freed_bytes:
        print(f"compacted {name} from {before} to {after}: {format_size(freed_bytes)} given back")
    else:
        print(f"{name} is compact already, at {after}")
    if done.history_bytes > _HISTORY_SHARE_MIN * done.after_bytes:
        note(
            f"{format_size(done.history_bytes)} of what is left is history, which keeps "
            "deleted and replaced rows for as long as each table's --history"
        )
