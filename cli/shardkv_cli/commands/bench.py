"""`bench`: measure a cluster, in tables of its own."""

import math

import click
import msgspec

from shardkv_cli.session import Session, with_session
from shardkv_cli.terminal import Number, note, print_table

_ROWS_MAX = 1_000_000


@click.command()
@click.option(
    "--workload",
    "workloads",
    metavar="NAME[,...]",
    multiple=True,
    help="load, ordered-load, a to f (YCSB), put, batch-get, scan, lone-get or lone-put.  "
    "[default: all]",
)
@click.option(
    "--callers",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="At once, except in loads and lone-*.  [default: 64; 8 for batch-get, 4 for scan]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 600, min_open=True),
    metavar="S",
    default=3,
    show_default=True,
    help="For each workload.",
)
@click.option(
    "--rows",
    type=click.IntRange(1, _ROWS_MAX),
    metavar="N",
    default=50_000,
    show_default=True,
    help="Of 1 KB each.",
)
@with_session
def bench(
    session: Session, workloads: tuple[str, ...], callers: int | None, seconds: float, rows: int
) -> None:
    """Measure a cluster's throughput and latency.

    Works in tables of its own, named bench_*, and drops them. Every answer is checked. The load
    comes from one process, and competes with the cluster's other users.

    \b
    Examples:
      shardkv bench
      shardkv bench --workload a,c --callers 16 --seconds 10
      shardkv bench --workload load --rows 500000 --json
    """
    import uvloop

    from shardkv import aio
    from shardkv_deploy.bench.data import Dataset
    from shardkv_deploy.bench.driver import Driver, Measurement, interrupt_on_sigterm
    from shardkv_deploy.bench.store import Shardkv
    from shardkv_deploy.bench.workloads import LOADS, WORKLOADS

    known = [*LOADS, *WORKLOADS]
    names = [word.strip().lower() for text in workloads for word in text.split(",")] or known
    if unknown := [name for name in names if name not in known]:
        raise click.UsageError(f"There is no workload {unknown[0]!r}; try {', '.join(known)}.")
    if math.isnan(seconds):
        raise click.UsageError("--seconds must be a number.")

    async def measure(driver: Driver, name: str) -> Measurement:
        note(f"running {name}")
        if name in LOADS:
            return await driver.load(name, rows)
        return await driver.run(name, seconds, callers)

    async def measure_all() -> list[Measurement]:
        async with aio.connect(session.cluster, **session.settings) as db:
            store = Shardkv(db)
            driver = Driver(store, Dataset(rows))
            try:
                return [await measure(driver, name) for name in names]
            finally:
                await store.drop_tables()

    interrupt_on_sigterm()
    runs = uvloop.run(measure_all())
    if session.json:
        click.echo(msgspec.json.encode(runs))
        return
    print_table(
        ["workload", "callers", "rate", "of", "p50 ms", "p95 ms", "p99 ms", "max ms"],
        [
            [run.workload, Number(run.callers), Number(f"{run.per_second:,.0f}"), f"{run.unit}/s"]
            + (
                [Number(f"{ms:.2f}") for ms in msgspec.structs.astuple(run.latency_ms)]
                if run.latency_ms
                else [""] * 4
            )
            for run in runs
        ],
    )
