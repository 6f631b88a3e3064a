import json
import subprocess
import sys

import pytest

from shardkv import aio
from shardkv_deploy.bench.data import Dataset, row_of
from shardkv_deploy.bench.driver import Driver, Latency
from shardkv_deploy.bench.puts import Puts
from shardkv_deploy.bench.store import Shardkv
from shardkv_deploy.bench.workloads import LOADS, WORKLOADS, WrongAnswer


def bench(cluster, *arguments):
    command = [sys.executable, "-m", "shardkv_cli", "bench", "--cluster", cluster.address]
    return subprocess.run([*command, *arguments], capture_output=True, text=True)


@pytest.fixture
async def store(cluster):
    async with aio.connect(cluster.address) as db:
        store = Shardkv(db, partitions=1)
        yield store
        await store.drop_tables()


def test_the_command_runs_every_workload_and_drops_its_tables(cluster, db):
    done = bench(cluster, "--rows", "150", "--seconds", "0.02", "--callers", "3", "--json")
    assert done.returncode == 0, done.stderr
    runs = {run["workload"]: run for run in json.loads(done.stdout)}
    assert list(runs) == [*LOADS, *WORKLOADS]
    assert [runs[load]["count"] for load in LOADS] == [150, 150]
    assert (runs["a"]["callers"], runs["lone-put"]["callers"]) == (3, 1)
    assert not [table for table in db.tables() if table.name.startswith("bench_")]


def test_an_unknown_workload_is_bad_usage(cluster):
    done = bench(cluster, "--workload", "a,z")
    assert done.returncode == 2
    assert "no workload 'z'" in done.stderr


@pytest.mark.parametrize("fault", ["changed", "missing"])
async def test_every_read_catches_a_wrong_row(store, fault):
    data = Dataset(1)
    driver = Driver(store, data)
    await driver.run("c", 0.001)
    await driver.run("scan", 0.001)
    for name in store.tables:
        table, key = await store.db.table(name), data.rows[0]["key"]
        await (table.update(key, set={"field9": "x"}) if fault == "changed" else table.delete(key))
    for workload in ("c", "f", "batch-get", "scan", "e", "lone-get"):
        with pytest.raises(WrongAnswer):
            await driver.run(workload, 0.001)
    with pytest.raises(WrongAnswer):
        await (await driver.prepare("d")).get_latest()


async def test_a_load_that_loses_a_row_is_caught(store):
    create = store.create_table

    async def create_lossy(ordered):
        table = await create(ordered)
        load = table.table.load
        table.table.load = lambda rows: load(list(rows)[:-1])
        return table

    store.create_table = create_lossy
    with pytest.raises(WrongAnswer):
        await Driver(store, Dataset(1)).load("load", 20)


@pytest.mark.parametrize("workload", ["lone-put", "a", "f", "d"])
async def test_a_put_that_is_acknowledged_and_lost_is_caught(store, workload):
    create = store.create_table

    async def create_lossy(ordered):
        table = await create(ordered)
        table.put = lambda row: table.get(row["key"])
        return table

    store.create_table = create_lossy
    data = Dataset(5)
    data.chances = [0.0, 0.9]  # The first call writes.
    with pytest.raises(WrongAnswer):
        await Driver(store, data).run(workload, 0.001)


def test_a_read_may_give_any_value_that_was_current_while_it_ran():
    puts, row = Puts(), row_of(0)
    key = row["key"]
    (first, first_began), (second, second_began) = puts.begin(row), puts.begin(row)
    assert all(puts.allows(row, 0, found) for found in (row, first, second))
    puts.end(key, second_began)
    puts.end(key, first_began)
    floor = puts.floors[key]
    assert [puts.allows(row, floor, found) for found in (row, first, second)] == [False, True, True]
    third, third_began = puts.begin(row)
    puts.end(key, third_began)
    wrong = [first, second, None, third | {"field9": ""}, puts.begin(row_of(1))[0] | {"key": key}]
    assert not any(puts.allows(row, puts.floors[key], found) for found in wrong)
    assert puts.allows(row, puts.floors[key], third)


def test_keys_are_zipfian():
    ranks = Dataset(1_000).ranks
    weights = [rank**-0.99 for rank in range(1, 1_001)]
    for first in (1, 10, 100):
        share = sum(rank < first for rank in ranks) / len(ranks)
        assert share == pytest.approx(sum(weights[:first]) / sum(weights), abs=0.01)


def test_percentiles():
    assert Latency.of(range(100, -1, -1)) == Latency(50_000, 95_000, 99_000, 100_000)
