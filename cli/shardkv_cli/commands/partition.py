"""`partition split` and `merge`."""

import click

from shardkv.internal.commands import idempotency_token, operator
from shardkv_cli.commands.rows import table_and_key
from shardkv_cli.completion import table_argument
from shardkv_cli.session import KeyCommand, Session, print_json, with_session
from shardkv_cli.terminal import note
from shardkv_cli.values import parse_prefix
from shardkv_proto import admin
from shardkv_proto.errors import InvalidRequest


@click.group()
def partition() -> None:
    """Split and merge the partitions of a dynamic table by hand."""


@partition.command(cls=KeyCommand)
@table_and_key
@with_session
def split(session: Session, name: str, key: list[str]) -> None:
    """Begin a new partition at a key, or at its leading values.

    It copies no data, and is never merged away by itself.

    \b
    Example:
      shardkv partition split weather JFK 2013-01-15
    """
    schema = session.db.table(name).schema
    if len(key) < max(len(schema.hashed), 1):
        raise InvalidRequest(
            f"give a value for {', '.join(map(str, schema.hashed or schema.ordered[:1]))}"
        )
    done = session.db.admin(admin.SplitPartition(name, schema.prefix(parse_prefix(schema, key))))
    _reshaped(session, done, "partitions {} and {} meet there")


@partition.command()
@table_argument
@click.argument("id", metavar="PARTITION_ID", type=click.IntRange(0, 1 << 62))
@with_session
def merge(session: Session, name: str, id: int) -> None:
    """Merge a partition with the next one.

    If they lie on different nodes, it makes a plan to approve, and exits with 4.
    """
    done = session.db.admin(admin.MergePartition(name, id, idempotency_token(), operator()))
    _reshaped(session, done, "they are now partition {}")


def _reshaped(session: Session, done: admin.Reshaped, message: str) -> None:
    if session.json:
        print_json({"partitions": done.partitions})
    else:
        note(message.format(*done.partitions))
