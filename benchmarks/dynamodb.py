"""The DynamoDB API beside etcd and moto, and the controller meanwhile: `make bench-dynamodb`."""

import argparse
import asyncio
import multiprocessing
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AsyncExitStack, suppress
from statistics import median

import msgspec

import shardkv
from benchmarks import command, report
from benchmarks.compare import find_leader, turns
from benchmarks.results import Machine
from benchmarks.stores import etcd
from benchmarks.stores.dynamodb import DynamoStore, start_moto
from shardkv_deploy.bench.data import ROWS_MAX, Dataset, row_of
from shardkv_deploy.bench.driver import Driver, Latency, Measurement, cpu_seconds, lasting
from shardkv_deploy.bench.store import Store
from shardkv_deploy.bench.workloads import WORKLOADS
from shardkv_deploy.chaos.probes import read_map
from shardkv_deploy.local import LocalCluster
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.admin import GetRevision
from shardkv_proto.errors import Error

STORES = ("shardkv", "etcd", "moto")
TITLES = {"c": "gets", "put": "puts"}
TARGETS = {"etcd": (1, 2), "moto": (10, 10)}  # Reach and aim, as shardkv's rate over theirs.
CREATE_S_MAX = 0.2
CALLERS = 64
_TABLES_MADE = 9
_PROBE_PAUSE_S = 0.02
_LARGE_BODY_VALUES = 1_500_000  # Just under 16 MB of them.

Runs = dict[str, dict[str, list[Measurement]]]  # By workload and store.


async def measure_rates(drivers: dict[str, Driver], rounds: int, seconds: float) -> Runs:
    runs: Runs = {workload: {name: [] for name in drivers} for workload in TITLES}
    for number in range(rounds):
        for workload in TITLES:
            for name, driver in turns(drivers, workload, number):
                await find_leader(driver.store)
                runs[workload][name].append(run := await driver.run(workload, seconds, CALLERS))
                command.note(f"{name:8} {report.line(run)}")
    return runs


def rate_rows(runs: Runs) -> Iterator[list[str]]:
    for workload, by_store in runs.items():
        rates = {name: [run.per_second for run in own] for name, own in by_store.items()}
        contest = report.Contest(workload, TITLES[workload], "ops/s", rates)
        verdicts = []
        for peer, (reach, aim) in TARGETS.items():
            ratio = contest.ratio("shardkv", peer)
            met = ratio and ("aim met" if ratio >= aim else "met" if ratio >= reach else "missed")
            verdicts.append(f"{report.times(ratio)} (reach {reach}×: {met})" if ratio else "")  # noqa: RUF001
        yield [f"{contest.title}, {CALLERS} callers, ops/s", *map(contest.cell, STORES), *verdicts]
        costs = {
            name: f"{median(run.client_cpu_us for run in own):.0f} + "
            f"{median(run.server_cpu_us or 0 for run in own):.0f}"
            for name, own in by_store.items()
        }
        yield ["CPU for each, client + servers, µs", *(costs.get(s, "") for s in STORES), "", ""]


async def measure_creation(store: Store) -> str:
    """Until the table has taken a write."""
    took = []
    for _ in range(_TABLES_MADE):
        began = time.perf_counter()
        await (await store.create_table(ordered=False)).put(row_of(0))
        took.append(time.perf_counter() - began)
    verdict = "met" if median(took) < CREATE_S_MAX else "missed"
    return (
        f"Creating a table and writing to it takes {median(took):.3f} s "
        f"({min(took):.3f} to {max(took):.3f}); under {CREATE_S_MAX} s: {verdict}."
    )


def probe(address: str, seconds: float) -> Latency:
    """How soon the controller answers. It runs in a process of its own."""
    took, going = [], lasting(seconds)
    with shardkv.connect(address, token="", ca="") as db:
        db.admin(GetRevision())
        while going():
            began = time.perf_counter()
            db.admin(GetRevision())
            took.append(time.perf_counter() - began)
            time.sleep(_PROBE_PAUSE_S)
    return Latency.of(took or [seconds])


async def controller_rows(
    cluster: LocalCluster, driver: Driver, pool: Executor, seconds: float
) -> list[list[str]]:
    store, steps = driver.store, await driver.prepare("c")
    assert isinstance(store, DynamoStore)
    large = msgspec.json.encode(
        {"TableName": "bench_0", "Item": {"key": {"L": [{"N": "1"}] * _LARGE_BODY_VALUES}}}
    )

    async def flood(callers: int, operation: bytes, body: bytes) -> None:
        async def caller() -> None:
            while going():
                with suppress(Error):  # Most of these are meant to be refused.
                    await store.client.send(operation, body)

        await asyncio.gather(*(caller() for _ in range(callers)))

    missing = b'{"TableName": "missing", "Key": {"key": {"S": "a"}}}'
    loads: dict[str, Callable[[], Awaitable[object]]] = {
        "none": lambda: asyncio.sleep(seconds),
        "gets and puts": lambda: driver.call(WORKLOADS["a"], steps, CALLERS, going),
        "bodies of 15 MB": lambda: flood(4, b"PutItem", large),
        "DescribeTable": lambda: flood(CALLERS, b"DescribeTable", b'{"TableName": "bench_0"}'),
        "gets from a missing table": lambda: flood(CALLERS, b"GetItem", missing),
    }
    rows, router, loop = [], [cluster.pid("router1") or 0], asyncio.get_running_loop()
    await loop.run_in_executor(pool, probe, cluster.address, 0)
    for name, load in loads.items():
        before, cpu, began = _roles(cluster), cpu_seconds(router), time.monotonic()
        going = lasting(seconds)
        probing = loop.run_in_executor(pool, probe, cluster.address, seconds)
        _, took = await asyncio.gather(load(), probing)
        share = (cpu_seconds(router) - cpu) / (time.monotonic() - began)
        figures = (f"{each:.1f}" for each in (took.p50, took.p99, took.max))
        rows.append([name, *figures, f"{share:.0%}", "no" if _roles(cluster) == before else "YES"])
        await driver.settle()
    await steps.check()
    return rows


def _roles(cluster: LocalCluster) -> object:
    """All that an election, a missed heartbeat or a failover would change."""
    map = read_map(cluster.address)
    states = {node.name: node.state for node in map.nodes.values()}
    return (
        map.cluster and map.cluster.terms,
        states,
        {p.id: p.epoch for p in map.partitions.values()},
    )


async def compare(options: argparse.Namespace) -> None:
    machine, data = Machine.here(), Dataset(options.rows)
    async with AsyncExitStack() as stack:
        cluster = stack.enter_context(temporary_cluster(zookeeper=options.zookeeper))
        pids = [pid for member in cluster.state.members if (pid := member.pid)]
        stores: dict[str, Store] = {
            "shardkv": DynamoStore(cluster.dynamodb.removeprefix("http://"), pids)
        }
        async with AsyncExitStack() as peers:
            if "etcd" in options.peers:
                stores["etcd"] = await peers.enter_async_context(etcd.start())
            if "moto" in options.peers:
                stores["moto"] = await peers.enter_async_context(start_moto())
            drivers = {name: Driver(store, data) for name, store in stores.items()}
            runs = await measure_rates(drivers, options.rounds, options.seconds)
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn) as pool:
            health = await controller_rows(cluster, drivers["shardkv"], pool, options.seconds)
        creation = await measure_creation(stores["shardkv"])
    print(f"{options.rows:,} rows of 1 KB, on {machine}.\n")
    print(report.table(["", *STORES, "Against etcd", "Against moto"], rate_rows(runs)))
    print(f"\n{creation}\n")
    heads = ["Load on the port", "Controller's answer: median, ms", "p99", "Most", "Router's CPU"]
    print(report.table([*heads, "An election or a failover"], health))


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-dynamodb", description=__doc__)
    command.add_names(parser, "--peers", STORES[1:], STORES[1:])
    command.add_number(parser, "--rounds", 3, 100)
    command.add_number(parser, "--seconds", 3.0, 600)
    command.add_number(parser, "--rows", 10_000, ROWS_MAX)
    parser.add_argument("--zookeeper", metavar="HOSTS/chroot", help="default: a local file")
    command.run(compare(parser.parse_args()))


if __name__ == "__main__":
    main()
