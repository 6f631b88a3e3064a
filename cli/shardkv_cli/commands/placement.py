"""`partitions` and `locate`: where rows lie."""

from collections.abc import Sequence
from typing import Any

import click
import msgspec

from shardkv_cli.commands.rows import table_and_key
from shardkv_cli.completion import table_argument
from shardkv_cli.session import KeyCommand, Session, print_json, with_session
from shardkv_cli.terminal import Number, print_table
from shardkv_cli.units import format_size
from shardkv_cli.values import parse_key
from shardkv_proto.admin import PartitionInfo
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.reports.keyspaces import edge_text, edge_value


@click.command()
@table_argument
@with_session
def partitions(session: Session, name: str) -> None:
    """List a table's partitions and the nodes that keep them.

    Each holds the keys, or the hashes, from its start up to but not including its end.

    \b
    Example:
      shardkv partitions weather
    """
    table = session.db.table(name)
    if session.json:
        print_json([_for_json(table.schema, partition) for partition in table.partitions()])
    else:
        _print(table.schema, table.partitions())


@click.command(cls=KeyCommand)
@table_and_key
@with_session
def locate(session: Session, name: str, key: list[str]) -> None:
    """Show the partition that a key belongs to.

    \b
    Example:
      shardkv locate planes N14228
    """
    table = session.db.table(name)
    partition = table.locate(parse_key(table.schema, key))
    if session.json:
        print_json(_for_json(table.schema, partition))
    else:
        _print(table.schema, [partition])


def _for_json(schema: Schema, partition: PartitionInfo) -> dict[str, Any]:
    ends = {"start": edge_value(schema, partition.start), "end": edge_value(schema, partition.end)}
    return msgspec.structs.asdict(partition) | ends


def _print(schema: Schema, partitions: Sequence[PartitionInfo]) -> None:
    rows = [
        [
            Number(p.id),
            edge_text(schema, p.start) or "(first)",
            edge_text(schema, p.end) or "(last)",
            p.primary,
            ", ".join(
                n if n in p.in_sync else f"{n} (behind)" for n in p.replicas if n != p.primary
            ),
            Number("?" if p.rows is None else f"{p.rows:,}"),
            Number("?" if p.bytes is None else format_size(p.bytes)),
        ]
        for p in partitions
    ]
    unit = "hash" if schema.hashed else "key"
    print_table(
        ["id", f"start {unit}", f"end {unit}", "primary", "followers", "rows", "size"], rows
    )
