"""`table create`, `list`, `show`, `alter`, `rekey`, `clone`, `rename` and `drop`."""

import csv
import shlex
from collections.abc import Sequence
from typing import Any

import click

from shardkv_cli.completion import table_argument, table_names
from shardkv_cli.misfits import find_misfits
from shardkv_cli.moments import Moment, at_option
from shardkv_cli.plans.following import approve_option, brief_option, offer_plan, show_plan
from shardkv_cli.session import Session, print_json, together, with_session, yes_option
from shardkv_cli.terminal import (
    Number,
    confirm,
    counted,
    note,
    print_fields,
    print_table,
    printable,
    progress,
)
from shardkv_cli.ttl import alter_ttl
from shardkv_cli.units import Size, format_size
from shardkv_cli.values import describe_key, parse_prefix
from shardkv_proto.admin import (
    GetHistory,
    HistoryInfo,
    SetHistory,
    SetProperties,
    SetTtlField,
)
from shardkv_proto.encoding.expiry import format_ttl, history_ms_of
from shardkv_proto.encoding.indexes import Index
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import key_options, plain
from shardkv_proto.errors import Error
from shardkv_proto.limits import PARTITIONS_MAX, REPLICAS_MAX
from shardkv_proto.records import Table

_COUNT = click.IntRange(1, PARTITIONS_MAX)
_HISTORY = "How far back it can be read, as 24h."

_key_options = together(
    click.option("--hash", metavar="COLUMNS", help="Place rows by a hash of these columns."),
    click.option("--sort", metavar="COLUMNS", help="With --hash: order the rows of one hash key."),
    click.option("--range", metavar="COLUMNS", help="Place rows in the order of these columns."),
)
_partition_options = together(
    click.option("--partitions", type=_COUNT, metavar="N", help="A fixed number of partitions."),
    click.option("--partitions-per-node", type=_COUNT, metavar="N", help="So many for each node."),
    click.option(
        "--split-size", type=Size(), help="The size limit of a dynamic partition, as 64MB."
    ),
    click.option(
        "--split-at",
        multiple=True,
        metavar="V[,V...]",
        help="Start a partition at this key prefix.",
    ),
)


@click.group()
def table() -> None:
    """Create, list, show, alter, rekey, clone, rename and drop tables."""


@table.command()
@click.argument("name")
@_key_options
@click.option("--counters", metavar="COLUMNS", help="Rows of counters, which take only adds.")
@click.option("--replicas", type=_COUNT, metavar="N", help="Copies of each row.  [default: 3]")
@_partition_options
@click.option("--ttl", metavar="DURATION", help="Rows expire this long after a put, as 30d.")
@click.option("--history", metavar="DURATION", help=f"{_HISTORY}  [default: 10m]")
@click.option(
    "--if-absent", "exist_ok", is_flag=True, help="Succeed if it exists, with these options."
)
@with_session
def create(session: Session, name: str, split_at: list[str], **options: Any) -> None:
    """Create a table.

    COLUMNS are name:type or name:type:desc, separated by commas. The types are str, int, float,
    decimal, bytes, timestamp and uuid. Fields outside the key need no declaration.

    \b
    Examples:
      shardkv table create users --hash id:str
      shardkv table create readings --range sensor:str,at:timestamp --split-at m
      shardkv table create posts --hash user:str --sort at:timestamp:desc
      shardkv table create views --counters id:str
    """
    schema = Schema.parse(options["counters"] or options["hash"], options["sort"], options["range"])
    created = session.db.create_table(name, split_at=_split_points(schema, split_at), **options)
    for warning in created.warnings:
        note(f"warning: {warning}")
    record = created.record
    if session.json:
        print_json(_for_json(record))
    else:
        copies = counted(record.replicas, "copy", "copies")
        note(f"table {name} is ready: {schema.method}, {_partitioning(record)}, {copies}")


@table.command()
@table_argument
@click.option(
    "--replicas",
    type=click.IntRange(1, REPLICAS_MAX),
    metavar="N",
    help="Copies of each row.",
)
@click.option("--history", metavar="DURATION", help=_HISTORY)
@click.option("--ttl", metavar="DURATION", help="Rows expire this long after a put, or never.")
@click.option(
    "--existing",
    is_flag=True,
    help="With --ttl: stored rows get it too, from their last write. Older ones are deleted.",
)
@yes_option
@click.option(
    "--ttl-field",
    metavar="FIELD",
    help="Rows expire at the time in this field, in seconds since 1970. '' turns that off.",
)
@click.option(
    "--protect/--no-protect", default=None, help="Refuse to drop it, or allow that again."
)
@brief_option
@with_session
def alter(
    session: Session,
    name: str,
    replicas: int | None,
    history: str | None,
    ttl: str | None,
    existing: bool,
    yes: bool,
    ttl_field: str | None,
    protect: bool | None,
    brief: bool,
) -> None:
    """Change a table's TTL, history, protection or copies.

    A new number of copies only makes a plan, which you then approve.

    A new TTL is for rows that are put from now on. The rows already there keep their expiry,
    unless you give --existing, which counts those that it will delete and asks first.

    A shorter history deletes the older past at once, and a longer one brings none back.

    \b
    Examples:
      shardkv table alter orders --history 24h
      shardkv table alter sessions --ttl 1h
      shardkv table alter events --ttl 30d --existing
      shardkv table alter sessions --ttl-field expires
      shardkv table alter orders --replicas 5
    """
    if [replicas, history, ttl, ttl_field, protect].count(None) != 4:
        raise click.UsageError(
            "Give one of --replicas, --history, --ttl, --ttl-field and --protect."
        )
    if existing and ttl is None:
        raise click.UsageError("--existing goes with --ttl.")
    if yes and not existing:
        raise click.UsageError("Only --existing asks a question, so there is none for --yes.")
    if brief and replicas is None:
        raise click.UsageError("Only --replicas makes a plan, so there is none to show --brief.")
    if protect is not None:
        _set_protection(session, name, protect)
        return
    if ttl is not None:
        alter_ttl(session, name, ttl, existing, yes)
        return
    if ttl_field is not None:
        _set_ttl_field(session, name, ttl_field)
        return
    if history is not None:
        _set_history(session, name, history_ms_of(history))
        return
    assert replicas
    show_plan(session, session.db.plan_replicas(name, replicas), brief)


def _set_ttl_field(session: Session, name: str, field: str) -> None:
    session.db.admin(SetTtlField(session.current_table(name).record.id, field))
    if session.json:
        print_json({"name": name, "ttl_field": field or None})
    elif field:
        note(f"the rows of table {name} expire at the time in {field!r}")
    else:
        note(f"table {name} has no TTL field")


def _set_protection(session: Session, name: str, protect: bool) -> None:
    session.db.admin(SetProperties(session.current_table(name).record.id, protected=protect))
    if session.json:
        print_json({"name": name, "protected": protect})
    else:
        note(f"table {name} {'cannot' if protect else 'can'} be dropped")


def _set_history(session: Session, name: str, history_ms: int) -> None:
    session.db.admin(SetHistory(session.current_table(name).record.id, history_ms))
    if session.json:
        print_json({"name": name, "history": format_ttl(history_ms)})
    else:
        note(f"table {name} keeps {format_ttl(history_ms)} of history")


@table.command()
@table_argument
@_key_options
@_partition_options
@click.option("--check", is_flag=True, help="Make no plan, but list the rows that would stop it.")
@approve_option
@brief_option
@with_session
def rekey(
    session: Session,
    name: str,
    split_at: list[str],
    check: bool,
    approves: bool,
    brief: bool,
    **options: Any,
) -> None:
    """Make a plan that gives a table another key.

    The table stays in use while it is copied, indexes and all. If two rows would get one key, or a
    row has none, the plan fails and the table stays as it was. --check lists all such rows.

    \b
    Examples:
      shardkv table rekey readings --hash sensor:str --sort at:timestamp --check
      shardkv table rekey readings --hash sensor:str --sort at:timestamp
    """
    schema = Schema.parse(options["hash"], options["sort"], options["range"])
    if check and approves:
        raise click.UsageError("--check makes no plan, so there is none to --approve.")
    if check:
        _check_key(session, name, schema)
        return
    plan = session.db.plan_rekey(name, split_at=_split_points(schema, split_at), **options)
    offer_plan(session, plan, brief, approves)


def _check_key(session: Session, name: str, new: Schema) -> None:
    found = session.current_table(name)
    rows = found.scan(fields=list({*found.schema.names, *new.names}))
    keyless = sharing = 0
    for key, new_key, problem in find_misfits(found.schema, new, rows):
        keyless += new_key is None
        sharing += new_key is not None
        if session.rows_as_json:
            wanted = new_key and list(map(plain, new_key))
            print_json({"key": list(map(plain, key)), "new_key": wanted, "problem": problem})
        else:
            shared = f" ({describe_key(new_key)})" if new_key else ""
            print(printable(f"row ({describe_key(key)}): {problem}{shared}"))
    if keyless or sharing:
        raise Error(
            f"{counted(keyless + sharing, 'row')} would stop the plan: {keyless:,} with no new "
            f"key, and {sharing:,} that share one"
        )
    note(f"every row of {name} has a new key of its own")


def _split_points(schema: Schema, words: Sequence[str]) -> list[tuple[Any, ...]]:
    """Commas part the columns of one point, or the points if the key has one column."""
    try:
        points = list(csv.reader(words, strict=True))
    except csv.Error as error:
        raise click.BadParameter(f"{error}.", param_hint="--split-at") from None
    if len(schema.columns) == 1:
        points = [[text] for point in points for text in point]
    return [parse_prefix(schema, point) for point in points]


@table.command("list")
@with_session
def list_(session: Session) -> None:
    """List the tables."""
    records = sorted((table.record for table in session.db.tables()), key=lambda table: table.name)
    if session.json:
        print_json(list(map(_for_json, records)))
    elif records:
        rows = [
            [_title(r), r.schema.method, _key(r.schema), _partitioning(r), Number(r.replicas)]
            for r in records
        ]
        print_table(["table", "method", "key", "partitioning", "copies"], rows)
    else:
        note("there are no tables; make one with `shardkv table create`")


@table.command()
@table_argument
@with_session
def show(session: Session, name: str) -> None:
    """Show a table's key, partitioning, size and history."""
    found = session.current_table(name)
    record, partitions = found.record, found.partitions()
    rows = _total([partition.rows for partition in partitions])
    if rows and record.counters and record.salts:  # A partition counts each stripe.
        rows = found.count()
    size = _total([partition.bytes for partition in partitions])
    history = session.db.admin(GetHistory(name))
    if session.json:
        sizes = {"rows": rows, "bytes": size, "history_bytes": history.bytes}
        print_json(_for_json(record) | {"partitions": len(partitions)} | sizes)
        return
    print_fields(
        {
            "table": _title(record),
            "method": record.schema.method,
            "key": _key(record.schema),
            "partitioning": _partitioning(record),
            "partitions": f"{len(partitions):,}",
            "copies": str(record.replicas),
            **_ttl(record),
            **({"existing rows": "being given their new expiry"} if record.ttl_reset else {}),
            "rows": "unknown" if rows is None else f"{rows:,}",
            "size": "unknown" if size is None else format_size(size),
            "history": _history(record, history),
            **({"counters": "rows take only adds and deletes"} if record.counters else {}),
            **{
                f"salted {shlex.join(map(str, salt['key']))}": f"{salt['buckets']} buckets"
                for salt in _salts(record)
            },
            **{f"index {index.name}": _describe(index) for index in record.indexes},
        }
    )


@table.command()
@table_argument
@click.argument("new")
@at_option
@with_session
def clone(session: Session, name: str, new: str, at: Moment | None) -> None:
    """Copy a table as it is, or as it was, under a new name.

    The clone has the table's options, indexes, versions and expiries, and the key that it had then.
    To undo a mistake, clone the table as it was before, and swap the two.

    \b
    Examples:
      shardkv table clone orders orders_before --at 5m
      shardkv table rename orders_before orders --swap
    """
    with session.db.snapshot(name, at=at) as then, progress("cloning", None) as advance:
        made = session.db.clone_table(name, new, at=then, progress=advance)
    time = plain(then.time)
    if session.json:
        facts = {"version": then.version, "time": time, "warnings": made.warnings}
        print_json(_for_json(made.record) | facts)
    note(f"table {new} is a clone of {name} as of {time}")
    for warning in made.warnings:
        note(f"warning: {warning}")


@table.command()
@table_argument
@click.argument("new", shell_complete=table_names)
@click.option("--swap", is_flag=True, help="NEW exists, and takes this table's name.")
@with_session
def rename(session: Session, name: str, new: str, swap: bool) -> None:
    """Give a table another name, or swap the names of two.

    A swap is one instant, and running programs go on with the table that now has the name.

    \b
    Examples:
      shardkv table rename orders purchases
      shardkv table rename orders_before orders --swap
    """
    session.db.rename_table(name, new, swap=swap)
    if session.json:
        print_json({"ok": True})
    else:
        note(f"swapped tables {name} and {new}" if swap else f"renamed table {name} to {new}")


@table.command()
@table_argument
@yes_option
@with_session
def drop(session: Session, name: str, yes: bool) -> None:
    """Delete a table and all its rows, for good."""
    session.db.table(name)
    if not yes:
        confirm(f"delete table {name!r} and all its rows")
    session.db.drop_table(name)
    if session.json:
        print_json({"ok": True})
    else:
        note(f"dropped table {name}")


def _title(record: Table) -> str:
    return f"{record.name} (unfinished)" if record.restoring else record.name


def _describe(index: Index) -> str:
    return f"{','.join(map(str, index.columns))}; {index.scope}; {index.state}; {index.policy}"


def _history(record: Table, found: HistoryInfo) -> str:
    facts = [format_ttl(record.history_ms)]
    facts.append("size unknown" if found.bytes is None else format_size(found.bytes))
    if found.retired_layouts:
        facts.append(f"with {counted(found.retired_layouts, 'retired layout')}")
    if found.holds:
        facts.append(f"held by {counted(found.holds, 'snapshot')}")
    return ", ".join(facts)


def _ttl(record: Table) -> dict[str, str]:
    facts = {"ttl": record.ttl_ms and format_ttl(record.ttl_ms), "ttl_field": record.ttl_field}
    return {name: value for name, value in facts.items() if value}


def _salts(record: Table) -> list[dict[str, Any]]:
    return [
        {"key": list(map(plain, record.schema.decode(salt.prefix))), "buckets": len(salt.buckets)}
        for salt in record.salts
    ]


def _total(amounts: list[int | None]) -> int | None:
    return None if None in amounts else sum(filter(None, amounts))


def _key_for_json(schema: Schema) -> dict[str, list[str]]:
    hashed, ordered = list(map(str, schema.hashed)), list(map(str, schema.ordered))
    return {"hash": hashed, "sort": ordered if hashed else [], "range": [] if hashed else ordered}


def _key(schema: Schema) -> str:
    return " ".join(key_options(schema))


def _partitioning(record: Table) -> str:
    match record.partitioning.policy:
        case "dynamic":
            return f"dynamic ({format_size(record.partitioning.split_bytes)})"
        case "proportional":
            return f"proportional ({record.partitioning.per_node} a node)"
        case "fixed":
            return "fixed"


def _for_json(record: Table) -> dict[str, Any]:
    return {
        "name": record.name,
        "method": record.schema.method,
        **_key_for_json(record.schema),
        "counters": record.counters,
        "salted": _salts(record),
        "replicas": record.replicas,
        "partitioning": record.partitioning.policy,
        "split_size": record.partitioning.split_bytes or None,
        "partitions_per_node": record.partitioning.per_node or None,
        "history": format_ttl(record.history_ms),
        **_ttl(record),
        **({"ttl_backfill": True} if record.is_changing_ttl else {}),
        **({"protected": True} if record.protected else {}),
        **({"tags": record.tags} if record.tags else {}),
        **({"unfinished": True} if record.restoring else {}),
    }
