"""`demo`: a cluster, real data and a short tour. Every command shown is run as it is shown."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shardkv_cli.commands.local import DEFAULT_ADDRESS, bring_up, up_options
from shardkv_cli.commands.security import client_exports
from shardkv_cli.demo_load import keep_busy
from shardkv_cli.files.formats import open_reader
from shardkv_cli.files.readers import ReadOptions
from shardkv_cli.files.source import open_source
from shardkv_cli.files.staging import stage
from shardkv_cli.terminal import printable, styled
from shardkv_proto.cluster.plans import CONTROLLER
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import ConditionFailed

if TYPE_CHECKING:
    from shardkv import Database
    from shardkv_deploy.local import LocalCluster

DATA = Path(__file__).parent.parent / "nycflights13"
CHECKOUT = DATA.parent / "examples" / "checkout.jsonl"
NULL = "NA"


@dataclass(frozen=True)
class Sample:
    name: str
    story: str
    key: dict[str, str]
    placement: str = ""

    @property
    def path(self) -> str:
        return str(DATA / f"{self.name}.csv.gz")


SAMPLES = [
    Sample("planes", "A hash table spreads its rows evenly.", {"hash": "tailnum:str"}),
    Sample(
        "weather",
        "A range table keeps its rows in order: here by station, then time.",
        {"range": "origin:str,time_hour:timestamp"},
        "--split-at JFK --split-at LGA",
    ),
    Sample(
        "flights",
        "A compound table spreads the carriers, and keeps each one's flights newest first.",
        {"hash": "carrier:str", "sort": "time_hour:timestamp:desc,flight:int"},
    ),
]
TOUR = {
    "Write a row, and read it back.": [
        "put planes N0DEMO manufacturer=WRIGHT model=Flyer year:=1903",
        "get planes N0DEMO",
    ],
    "Scan one morning's weather at JFK.": [
        "scan weather JFK --gte 2013-01-26T11:00 --lt 2013-01-26T15:00 "
        "--fields origin,time_hour,temp,humid,visib"
    ],
    "United's flights that left over four hours late. The nodes do the filtering.": [
        "scan flights UA --where 'dep_delay>240' --fields time_hour,flight,origin,dest,dep_delay"
    ],
    "A local index is cheap to write, and a query asks every node. Long delays to SFO:": [
        "index create flights by_dest --on dest:str,dep_delay:int:desc --local --if-absent",
        "query flights by_dest SFO --gt 180 --fields time_hour,carrier,flight,dest,dep_delay",
        "query flights by_dest SFO --explain",
    ],
    "A global index keeps each value's entries together. One aircraft's first flights:": [
        "index create flights by_plane --on tailnum:str,time_hour:timestamp --global --by hash "
        "--if-absent",
        "query flights by_plane N14228 --lt 2013-01-10 --fields time_hour,tailnum,origin,dest",
        "query flights by_plane N14228 --explain",
    ],
    "See where the rows lie. One carrier's flights are all in one partition.": [
        "partitions weather",
        "scan flights UA --explain",
        "status",
    ],
}
SHOP = [
    "table create shop_stock --range sku:str --if-absent",
    "table create shop_wallets --range user:str --if-absent",
    "table create shop_orders --range user:str --if-absent",
    "put shop_stock mug left:=1",
    "put shop_wallets ada cents:=2000",
]
SUGGESTIONS = [
    "get planes N14228",
    "scan flights AA --where dest=LAX --limit 5",
    "scan planes --where 'seats>300' --count",
    "query flights by_dest LAX --within AA --count",
    "partitions flights",
]


@click.command()
@up_options
@click.option("--cluster", metavar="HOST:PORT[,...]", help="Use this cluster, and start none.")
@click.option("--load", is_flag=True, help="Then keep traffic running, until Ctrl-C.")
def demo(local: LocalCluster, cluster: str | None, load: bool, **options: Any) -> None:
    """Start a cluster, load real data and take a short tour.

    The cluster is left running. It is safe to run the demo again.

    \b
    Examples:
      shardkv demo
      shardkv demo --load
      shardkv demo --cluster 127.0.0.1:7400
    """
    import shardkv

    if cluster and any(value is not None for value in options.values()):
        raise click.UsageError("Give --cluster or the options that start a cluster, not both.")
    setup = ""
    if not cluster:
        _tell("Starting a cluster on this machine.", first=True)
        bring_up(local, **options)
        setup = _adopt_credentials(local)
    address = cluster or local.address
    is_default = address == DEFAULT_ADDRESS == os.environ.get("SHARDKV_CLUSTER", address)
    shell = Shell(_program(), [] if is_default else ["--cluster", address])

    with shardkv.connect(address) as db:
        _load(db, shell)
    for story, commands in TOUR.items():
        _tell(story)
        for command in commands:
            shell.run(command)
    _check_out(shell)

    if not cluster:
        _grow(local, shell)

    _tell("The cluster is still running. Try these:")
    if setup:
        print(f"  {printable(setup)}")
    for command in SUGGESTIONS:
        print(f"  {shell.spell(command)}")
    if not cluster:
        if dashboard := local.state.dashboard:
            _tell(f"Its dashboard is at {dashboard}")
        _tell(f"Its DynamoDB API is at {local.dynamodb}")
        _tell("To stop it, and keep its data:")
        print(" ", shlex.join([*shell.program, "down", "--dir", str(local.directory)]))
    if load:
        with suppress(KeyboardInterrupt), shardkv.connect(address) as db:
            _tell("Traffic runs until Ctrl-C. Find its hot spots in the dashboard, or with:")
            print(f"  {shell.spell('hot')}", flush=True)
            keep_busy(db)


@dataclass(frozen=True)
class Shell:
    program: list[str]
    options: list[str]

    def spell(self, command: str) -> str:
        return printable(shlex.join([*self.program, *shlex.split(command), *self.options]))

    def run(self, command: str) -> None:
        print(styled(f"$ {self.spell(command)}", fg="cyan"), flush=True)
        main = click.get_current_context().find_root().command
        with main.make_context("shardkv", [*shlex.split(command), *self.options]) as context:
            main.invoke(context)


def _adopt_credentials(local: LocalCluster) -> str:
    """Drop another cluster's, and use this one's. Returns a line that does so in a shell."""
    inherited = [os.environ.pop(name, "") for name in ("SHARDKV_CA", "SHARDKV_TOKEN")]
    if not local.state.secure:
        return "unset SHARDKV_CA SHARDKV_TOKEN" if any(inherited) else ""
    os.environ["SHARDKV_CA"] = str(local.secrets / "ca.pem")
    os.environ["SHARDKV_TOKEN"] = (local.secrets / "admin.token").read_text()
    return client_exports(local.secrets)


def _check_out(shell: Shell) -> None:
    _tell("A shop has one mug left, and a customer.")
    for command in SHOP:
        shell.run(command)
    _tell("A checkout is one transaction: it takes the mug, charges her and notes the order.")
    print(CHECKOUT.read_text(), end="")
    checkout = f"transact {shlex.quote(str(CHECKOUT))}"
    shell.run(checkout)
    _tell("A second one finds no mug, and so charges nothing.")
    try:
        shell.run(checkout)
    except ConditionFailed as failure:
        print(printable(f"error: {failure}"))
    shell.run("get shop_wallets ada")


def _grow(local: LocalCluster, shell: Shell) -> None:
    """Add a fourth node and give it its share, unless that has been done."""
    if len(local.names("node")) != 3:
        return
    _tell("Add a fourth node. It gets no data until a plan is approved.")
    Shell(shell.program, ["--dir", str(local.directory)]).run("local add")
    shell.run("rebalance plan --brief")
    with local.connect() as db:
        plan = [plan for plan in db.plans() if plan.proposed_by != CONTROLLER][-1]
    _tell("Approve it. Reads and writes go on while the partitions move.")
    shell.run(f"rebalance approve {plan.id} --wait")
    shell.run("verify")


def _program() -> list[str]:
    """How to call this very installation from a shell."""
    script = Path(sysconfig.get_path("scripts")) / "shardkv"
    if not script.exists():
        return [sys.executable, "-m", "shardkv_cli"]
    on_path = shutil.which("shardkv")
    if on_path and script.samefile(on_path):
        return ["shardkv"]
    is_below = Path.cwd() in script.parent.parents  # As after `make demo`: .venv/bin/shardkv.
    return [str(script.relative_to(Path.cwd()) if is_below else script)]


def _tell(story: str, *, first: bool = False) -> None:
    print(("" if first else "\n") + styled(story, bold=True), flush=True)


def _load(db: Database, shell: Shell) -> None:
    existing = {table.name: table.schema for table in db.tables()}
    for sample in SAMPLES:
        if sample.name in existing and existing[sample.name] != Schema.parse(**sample.key):
            raise ConditionFailed(
                f"table {sample.name!r} exists and is not the demo's; use another cluster or --dir"
            )
    _tell("The data is New York's flights of January 2013, from nycflights13 (CC0).")
    for sample in SAMPLES:
        _tell(sample.story)
        if sample.name in existing:
            added = _add_missing_rows(db, sample)
            print(
                f"Table {sample.name} is there already{f'; added {added:,} rows' if added else ''}."
            )
        else:
            key = " ".join(f"--{option} {columns}" for option, columns in sample.key.items())
            shell.run(f"table create {sample.name} {key} {sample.placement}")
            shell.run(f"import {sample.name} {shlex.quote(sample.path)} --null {NULL}")


def _add_missing_rows(db: Database, sample: Sample) -> int:
    """Finish an interrupted load, and leave alone any row that the user has changed since."""
    table = db.table(sample.name)
    schema = table.schema
    options = ReadOptions(keys={c.name: c.type for c in schema.columns}, nulls=frozenset({NULL}))
    with (
        open_source(sample.path) as source,
        stage(source, open_reader(source, options), schema) as staged,
    ):
        rows = staged.rows
    found = table.get_many([tuple(schema.key_of(row)) for row in rows])
    return table.put_many(row for row, old in zip(rows, found, strict=True) if old is None)
