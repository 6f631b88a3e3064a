"""The same work on shardkv, etcd and Valkey, taking turns in one run. This is `make bench`."""

import argparse
import asyncio
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from importlib import import_module, metadata
from itertools import pairwise, product
from pathlib import Path

import msgspec

from benchmarks import command, report
from benchmarks.results import FAILOVER, Machine, Pass, Results
from benchmarks.slow_sync import SlowSyncs
from benchmarks.stores import ours
from benchmarks.stores.contender import Contender
from shardkv_deploy.bench.data import ROWS_MAX, Dataset, rows_of
from shardkv_deploy.bench.driver import Driver, Measurement, read_back
from shardkv_deploy.bench.store import Store
from shardkv_deploy.bench.workloads import LOADS, WORKLOADS

STORES = ("shardkv", "threads", "router", "etcd", "valkey")
OTHER_ROUTES = ("threads", "router")  # To shardkv's cluster,
THEIR_WORKLOADS = ("a", "c")  # for these alone.
DISKS = {"plain": 0.0, "slow": 1.0}  # Milliseconds added to a sync.
_CLIENTS = {"shardkv": ["msgspec"], "etcd": ["aetcd", "grpcio"], "valkey": ["valkey", "libvalkey"]}
_FAILOVER_ROWS = 100


async def open_stores(stack: AsyncExitStack, names: Sequence[str]) -> dict[str, Store]:
    stores: dict[str, Store] = {}
    if {"shardkv", *OTHER_ROUTES} & set(names):
        stores["shardkv"] = local = await stack.enter_async_context(ours.start())
        blocking = stack.enter_context(local.cluster.connect(timeout=ours.TIMEOUT_S))
        stores["threads"] = ours.ThreadedShardkv(local, blocking)
        routed = ours.connect(local.cluster, "router")
        stores["router"] = ours.LocalShardkv(local.cluster, await stack.enter_async_context(routed))
    for name in names:
        if name not in stores:  # A peer's client is needed only if that peer is.
            peer = import_module(f"benchmarks.stores.{name}")
            stores[name] = await stack.enter_async_context(peer.start())
    return {name: stores[name] for name in names}


async def find_leader(store: Store) -> None:
    """Starved of CPU, a peer may have held an election, and would be called through a follower."""
    if isinstance(store, Contender):
        await store.leader()


async def measure_pause(driver: Driver) -> float:
    """The longest time between two rounds of writes to all shards, around a leader's death."""
    store = driver.store
    assert isinstance(store, Contender)
    table, rows = await store.create_table(ordered=False), list(rows_of(range(_FAILOVER_ROWS)))
    victim = await store.leader()
    ends: list[float] = []

    async def write() -> None:
        await store.put_despite(victim, table, rows)
        ends.append(time.monotonic())

    await write()
    killing = asyncio.create_task(asyncio.to_thread(store.kill, victim))
    while not killing.done():
        await write()
    await killing
    await write()
    await store.revive(victim)
    await read_back(table, _FAILOVER_ROWS)
    await driver.settle()
    return max(later - earlier for earlier, later in pairwise(ends))


def turns(drivers: dict[str, Driver], workload: str, number: int) -> list[tuple[str, Driver]]:
    """Those who can do this work, with another going first in each round."""
    ordered = WORKLOADS[workload].ordered if workload in WORKLOADS else LOADS.get(workload)
    able = [
        (name, driver)
        for name, driver in drivers.items()
        if (name not in OTHER_ROUTES or workload in THEIR_WORKLOADS)
        and (driver.store.scans or not ordered)
    ]
    first = number % max(len(able), 1)
    return able[first:] + able[:first]


async def run_pass(options: argparse.Namespace, delay_ms: float, results: Results) -> None:
    syncing = [*LOADS, *(name for name, workload in WORKLOADS.items() if workload.write_share)]
    workloads = options.workloads or [n for n in report.TARGETS if n in syncing or not delay_ms]
    timed = [name for name in workloads if name in WORKLOADS]
    data, this = Dataset(options.rows), Pass(delay_ms)

    def record(name: str, run: Measurement) -> None:
        this.runs.setdefault(name, []).append(run)
        command.note(f"{name:8} {report.line(run)}")

    slow = SlowSyncs(delay_ms / 1e3) if delay_ms else None
    async with AsyncExitStack() as stack:
        stores = await open_stores(stack, options.stores)
        drivers = {name: Driver(store, data) for name, store in stores.items()}
        for name, store in stores.items():
            if isinstance(store, Contender) and name in _CLIENTS:
                command.note(f"{name} runs as processes {' '.join(map(str, store.pids()))}")
                clients = ", ".join(f"{each} {metadata.version(each)}" for each in _CLIENTS[name])
                results.versions[name] = f"{store.version} (Python: {clients})"
        for number in range(options.rounds):
            for workload in timed:
                for name, driver in turns(drivers, workload, number):
                    await find_leader(driver.store)
                    record(name, await driver.run(workload, options.seconds, options.callers))
        for number in range(options.rounds if FAILOVER in workloads else 0):
            for name, driver in turns(drivers, FAILOVER, number):
                this.pauses_s.setdefault(name, []).append(pause := await measure_pause(driver))
                command.note(f"{name:8} {FAILOVER:12} {pause:9.2f} s")
        loads = [name for name in workloads if name in LOADS]  # Last, since they bloat the stores.
        for number, load in product(range(options.load_rounds), loads):
            for name, driver in turns(drivers, load, number):
                await find_leader(driver.store)
                record(name, await driver.load(load, options.load_rows))
        if slow:
            this.held = {n: slow.check(s.pids()) for n, s in stores.items() if n in _CLIENTS}
    results.passes.append(this)


async def compare(options: argparse.Namespace) -> None:
    called = f"make bench ARGS={shlex.quote(shlex.join(sys.argv[1:]))}".removesuffix(" ARGS=''")
    results = Results(called, Machine.here(), options.rows)
    options.out.mkdir(parents=True, exist_ok=True)
    for disk, delay_ms in DISKS.items():  # The slow one is last, since it cannot be undone.
        if disk in options.disks:
            command.note(f"starting {', '.join(options.stores)} on the {disk} disk")
            await run_pass(options, delay_ms, results)
            saved = options.out / "comparison.json"
            saved.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
            report.publish(saved)
    print(report.markdown(results))
    command.note(f"wrote {options.out}/comparison.json, .md and .svg")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description="Compare with etcd and Valkey.")
    command.add_names(parser, "--stores", STORES, STORES)
    command.add_names(parser, "--workloads", [*WORKLOADS, *LOADS, FAILOVER], None)
    command.add_names(parser, "--disks", list(DISKS), list(DISKS))
    command.add_number(parser, "--rounds", 3, 100)
    command.add_number(parser, "--seconds", 1.5, 600)
    command.add_number(parser, "--rows", 50_000, ROWS_MAX)
    command.add_number(parser, "--load-rows", 300_000, 2_000_000)
    command.add_number(parser, "--load-rounds", 3, 10)
    parser.add_argument("--callers", type=command.up_to(10_000), help="default: the workload's")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="DIR")
    command.run(compare(parser.parse_args()))


if __name__ == "__main__":
    main()
