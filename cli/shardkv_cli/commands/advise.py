"""`advise`: a table's design, from a file or from a live table."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from random import Random
from typing import Any

import click
import msgspec

from shardkv import Table
from shardkv.internal.loading.expiry import FIELD, own_fields
from shardkv_cli.advisor import recorded
from shardkv_cli.advisor.advice import advise as design
from shardkv_cli.advisor.model import NODES_MAX, Access, Advice, LiveTable, Pattern, Workload
from shardkv_cli.advisor.report import render
from shardkv_cli.advisor.sample import Sample, open_sample
from shardkv_cli.advisor.text import print_advice
from shardkv_cli.files.cells.columns import likely_type
from shardkv_cli.files.formats import open_reader
from shardkv_cli.files.options import file_options, read_options
from shardkv_cli.files.readers import ReadOptions, folded, read_rows
from shardkv_cli.files.source import Source, open_source
from shardkv_cli.files.writers import open_target
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.units import Size
from shardkv_proto.admin import GetTraffic
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import NAME_CHARACTERS_MAX

_GLANCE_ROWS = 1_000
_COUNT = re.compile(r"0|[1-9][0-9]{0,17}")


@click.command()
@click.argument("path", metavar="[FILE|-]", required=False)
@click.option("--table", metavar="TABLE", help="Go by a live table's rows, traffic and history.")
@click.option("--lookup", multiple=True, metavar="COLS", help="Reads by equal values.")
@click.option("--scan", multiple=True, metavar="COLS:COL", help="Reads of a range of COL.")
@click.option("--filter", multiple=True, metavar="COLS", help="Searches by other attributes.")
@click.option("--unique", multiple=True, metavar="COLS", help="No two rows may share these values.")
@click.option("--changes", multiple=True, metavar="COLS", help="Fields that updates change, or ''.")
@click.option("--together", multiple=True, metavar="COLS", help="What a transaction's rows share.")
@click.option("--nodes", type=click.IntRange(1, NODES_MAX), metavar="N", help="[default: enough]")
@click.option("--expected-size", type=Size(), help="Of the whole table, as 2TB.")
@click.option("--rate", type=click.IntRange(1, 10**9), metavar="N", help="Requests a second.")
@click.option(
    "--clients",
    type=click.Choice(["python", "remote", "other"]),
    default="python",
    help="The Python library (default), the same far from the nodes, or plain gRPC.",
)
@click.option("--name", metavar="NAME", help="The new table's.  [default: the file's]")
@click.option("--report", metavar="FILE", help="Also write an HTML page with charts.")
@file_options
@with_session
def advise(
    session: Session, path: str | None, table: str | None, report: str | None, **options: Any
) -> None:
    """Recommend a key, salt, indexes, partitions and a route.

    FILE holds rows in the order that they arrive, in any format that import reads, and needs no
    cluster. COLS are names with commas between. Any pattern may end in a weight, as id=10, and a
    scan in :desc or :asc before that. It changes nothing, and only prints commands.

    \b
    Examples:
      shardkv advise posts.csv --scan user:at:desc=5 --lookup id --expected-size 2TB
      shardkv advise items.jsonl --lookup id --filter colour --changes price --report design.html
      shardkv advise --table flights
    """
    if (path is None) == (table is None):
        raise click.UsageError("Give either a FILE or --table.")
    with suppress(OSError):  # Either may not exist.
        if report and path and Path(report).samefile("/dev/stdin" if path == "-" else path):
            raise InvalidRequest("--report names the file being read, and would replace it")
    accesses: tuple[Access, ...] = ("lookup", "scan", "filter", "together")
    name, changes = options.pop("name"), options.pop("changes")
    workload = Workload(
        table=table or name or _name_for(path or ""),
        patterns=tuple(Pattern.parse(a, text) for a in accesses for text in options.pop(a)),
        unique=tuple(_names("--unique", text) for text in options.pop("unique")),
        changing=tuple(n for text in changes if text for n in _names("--changes", text))
        if changes
        else None,
        nodes=options.pop("nodes"),
        expected_bytes=options.pop("expected_size"),
        rate_per_s=options.pop("rate"),
        clients=options.pop("clients"),
    )
    advice = _for_table(session, workload) if path is None else _for_file(path, workload, **options)
    if report:
        with open_target(report) as file:
            file.write(render(advice))
    if session.json:
        print_json(msgspec.to_builtins(advice))
    else:
        print_advice(advice)


def _names(option: str, text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if "" in names:
        raise InvalidRequest(f"{option} {text!r}: name the columns, with commas between")
    return names


def _name_for(path: str) -> str:
    stem = re.sub(r"\W+", "_", Path(path).name.partition(".")[0]).strip("_")
    return stem[:NAME_CHARACTERS_MAX] or "data"


def _for_file(path: str, workload: Workload, encoding: str, **reading: Any) -> Advice:
    options = read_options({}, {}, **reading)
    with open_source(path, encoding) as source:
        scanned = {folded(p.ranged) for p in workload.patterns if p.ranged}
        rows = _first_rows(source, options)
        likely = _likely_types(rows, scanned)
        # Only a column that is read by range must be what it looks like, or be told otherwise.
        ranged = scanned | {
            folded(name) for p in workload.patterns if p.access == "filter" for name in p.equal
        }
        needed = {name: kind for name, kind in likely.items() if folded(name) in ranged}
        hoped = {name: kind for name, kind in likely.items() if kind == "timestamp"}
        hoped |= dict.fromkeys(_whole_ids(rows, workload), "int")
        try:
            return _read(source, options, hoped | needed, workload)
        except _Unreadable as error:
            if hoped.keys() <= needed.keys():
                raise
            advice = _read(source, options, needed, workload)
            advice.warnings.append(f"Times and ids were read as they are written, since {error}")
            return advice


class _Unreadable(InvalidRequest):
    """The rows cannot be read with the types that were tried."""


def _read(
    source: Source, options: ReadOptions, types: dict[str, str], workload: Workload
) -> Advice:
    with ExitStack() as stack:
        try:
            reader = open_reader(source, replace(options, types={**types, **options.types}))
            rows = map(own_fields, read_rows(source, reader))
            data = stack.enter_context(open_sample(rows, workload.indexable))
        except InvalidRequest as error:
            raise _Unreadable(str(error)) from None
        advice = design(data, _as_spelled(workload, data))
    advice.warnings.extend(f"In the file, {each}" for each in reader.notes)
    return advice


def _first_rows(source: Source, options: ReadOptions) -> list[dict[str, Any]]:
    reader = open_reader(source, replace(options, rows_max=_GLANCE_ROWS))
    with closing(reader.records()) as records:
        rows = []
        for _, record in records:
            with suppress(InvalidRequest):  # The full reading reports it.
                rows.append(reader.row(record))
    return rows


def _whole_ids(rows: list[dict[str, Any]], workload: Workload) -> Iterator[str]:
    """A spreadsheet or a data frame may write the id 7 as 7.0."""
    naming = [*workload.unique, *(p.equal for p in workload.patterns if p.access != "filter")]
    wanted = {folded(name) for names in naming for name in names}
    for name in dict.fromkeys(n for row in rows for n in row if folded(n) in wanted):
        values = [row[name] for row in rows if row.get(name) is not None]
        if values and all(isinstance(value, float) and value.is_integer() for value in values):
            yield name


def _likely_types(rows: list[dict[str, Any]], scanned: set[str]) -> dict[str, str]:
    """Of the columns with text that holds times or numbers."""
    likely = {}
    for name in dict.fromkeys(n for row in rows for n in row if isinstance(row[n], str)):
        values = [row[name] for row in rows if type(row.get(name)) in (str, int, float)]
        texts = dict.fromkeys(filter(None, (str(value).strip() for value in values)))
        kind = likely_type(texts)
        if kind == "float" and all(map(str.isdigit, texts)):  # Codes, such as 007, stay text.
            is_count = folded(name) in scanned and all(map(_COUNT.fullmatch, texts))
            kind = "int" if is_count else "str"
        if kind not in ("str", "bool") and name != FIELD:
            likely[name] = kind
    return likely


def _as_spelled(workload: Workload, data: Sample) -> Workload:
    """Let `user_id` name the column `User ID`, as a table's key does in an import."""

    def spelled(name: str) -> str:
        alike = [column for column in data.types if folded(column) == folded(name)]
        return alike[0] if len(alike) == 1 else name

    patterns = tuple(
        msgspec.structs.replace(
            p, equal=tuple(map(spelled, p.equal)), ranged=p.ranged and spelled(p.ranged)
        )
        for p in workload.patterns
    )
    return msgspec.structs.replace(
        workload,
        patterns=patterns,
        unique=tuple(tuple(map(spelled, names)) for names in workload.unique),
        changing=workload.changing and tuple(map(spelled, workload.changing)),
    )


def _for_table(session: Session, workload: Workload) -> Advice:
    table = session.current_table(workload.table)
    if table.record.counters:
        raise InvalidRequest(
            f"{table.name} is a counter table, which keeps its key and has no indexes: "
            "`shardkv hot` names the counters to stripe"
        )
    touches = session.db.admin(GetTraffic(table.name))  # Before our own scan is part of it.
    keys = recorded.written_keys(table.record, touches)
    found: dict[tuple[Any, ...], Mapping[str, Any]] = {}

    def rows() -> Iterator[Mapping[str, Any]]:
        """Gets of the written rows would count as the application's, in the next advice."""
        wanted = set(keys)
        for row in table.scan(stale=True):
            if (key := tuple(table.record.schema.key_of(row))) in wanted:
                found[key] = row
            yield row

    live = _live(session, table)
    with ExitStack() as stack:
        data = stack.enter_context(open_sample(rows(), workload.indexable))
        written = [found[key] for key in keys if key in found]
        workload = _as_spelled(workload, data)
        told = {(p.equal, p.ranged) for p in workload.reads}
        seen = recorded.patterns_of(table.record, touches, guess=not told)
        workload = msgspec.structs.replace(
            workload,
            patterns=(*workload.patterns, *(p for p in seen if (p.equal, p.ranged) not in told)),
            nodes=workload.nodes or live.nodes,
            rate_per_s=workload.rate_per_s or recorded.rate_of(touches),
        )
        writes = stack.enter_context(open_sample(written or _guess_arrivals(data)))
        advice = design(data, workload, writes, live)
    if not written:
        advice.warnings.append(
            "Few rows were written in the last 30 seconds, so the shares of writes are a guess: "
            "rows are taken to arrive in the order of their first timestamp, or else at random."
        )
    return advice


def _live(session: Session, table: Table[Any]) -> LiveTable:
    nodes = [node.name for node in session.db.status().nodes if node.state != "retired"]
    partitions = sorted(table.partitions(), key=lambda partition: partition.start)
    nodes = list(dict.fromkeys([*nodes, *(partition.primary for partition in partitions)]))
    return LiveTable(
        record=table.record,
        nodes=len(nodes),
        starts=[partition.start for partition in partitions],
        primaries=[nodes.index(partition.primary) for partition in partitions],
        history=recorded.history_of(table),
    )


def _guess_arrivals(data: Sample) -> Iterator[Mapping[str, Any]]:
    numbers = sorted(Random(0).sample(data.picks, min(len(data.picks), recorded.WRITES_REPLAYED)))
    names = [name for name, kinds in data.types.items() if not kinds & {list, dict, set}]
    columns = [data.at(name, numbers) for name in names]
    rows = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    Random(0).shuffle(rows)
    if clocks := [n for n in names if all(isinstance(row[n], datetime) for row in rows)]:
        rows.sort(key=lambda row: row[clocks[0]])
    return iter(rows)
