"""`salt`."""

import click

from shardkv_cli.commands.rows import table_and_key
from shardkv_cli.plans.following import approve_option, brief_option, offer_plan
from shardkv_cli.session import KeyCommand, Session, with_session
from shardkv_cli.values import parse_prefix
from shardkv_proto.encoding.salts import BUCKETS_MAX


@click.command(cls=KeyCommand)
@table_and_key
@click.option(
    "--buckets",
    type=click.IntRange(1, BUCKETS_MAX),
    required=True,
    metavar="N",
    help="How many ways to spread the key. 1 takes the salt away.",
)
@approve_option
@brief_option
@with_session
def salt(
    session: Session,
    name: str,
    key: list[str],
    buckets: int,
    approves: bool,
    brief: bool,
) -> None:
    """Make a plan that spreads one hot hash key.

    In a compound table its rows go to several partitions, and in a counter table its adds do. The
    table stays in use while it is copied to its new layout.

    \b
    Example:
      shardkv salt posts celebrity --buckets 8
    """
    values = parse_prefix(session.db.table(name).schema, key)
    offer_plan(session, session.db.plan_salt(name, values, buckets=buckets), brief, approves)
