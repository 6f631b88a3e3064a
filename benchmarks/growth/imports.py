"""`shardkv import` into a hash table, beside etcd's load of the same rows, which reads no file."""

import asyncio
import csv
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, PIPE

import msgspec

from benchmarks import command
from benchmarks.growth.checks import check_rows
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.report import TARGETS
from benchmarks.stores import etcd, ours
from shardkv_deploy.bench.data import Dataset, row_of, rows_of
from shardkv_deploy.bench.driver import Driver, settle
from shardkv_proto.errors import Error

_ROWS = 150_000


async def imports(scale: Scale) -> Findings:
    rows = scale.of(_ROWS)
    with tempfile.TemporaryDirectory(prefix="shardkv-") as folder:
        files = _write_files(Path(folder), rows)
        rates: dict[str, list[float]] = {name: [] for name in (*files, "etcd")}
        async with ours.start() as store, etcd.start() as peer:
            for number in range(scale.rounds):
                first = number % len(names := list(rates))
                for name in names[first:] + names[:first]:
                    if name in files:
                        rate = await _import(store, files[name], rows)
                    else:
                        await peer.leader()
                        rate = (await Driver(peer, Dataset(1)).load("load", rows)).per_second
                    rates[name].append(rate)
    yield Finding(f"etcd's load of {rows:,} rows", (theirs := median(rates["etcd"])), "rows/s")
    reach, _ = TARGETS["load"]
    for name in files:
        yield Finding(f"importing as many from {name}", (rate := median(rates[name])), "rows/s")
        yield Finding(f"the import of {name}, over etcd", rate / theirs, "times", least=reach)


def _write_files(folder: Path, rows: int) -> dict[str, Path]:
    files = {"CSV": folder / "rows.csv", "JSON Lines": folder / "rows.jsonl"}
    with files["CSV"].open("w", newline="") as file:
        writer = csv.DictWriter(file, list(row_of(0)))
        writer.writeheader()
        writer.writerows(rows_of(range(rows)))
    with files["JSON Lines"].open("wb") as lines:
        lines.writelines(msgspec.json.encode(row) + b"\n" for row in rows_of(range(rows)))
    return files


async def _import(store: ours.LocalShardkv, file: Path, rows: int) -> float:
    """Rows a second, from the command's start to its exit."""
    table = (await store.create_table(ordered=False)).table
    words = [sys.executable, "-P", "-m", "shardkv_cli", "import", table.name, str(file)]
    environment = command.environment() | {"SHARDKV_CLUSTER": store.cluster.address}
    began = time.perf_counter()
    child = await asyncio.create_subprocess_exec(
        *words, stdout=DEVNULL, stderr=PIPE, env=environment
    )
    try:
        _, errors = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
    seconds = time.perf_counter() - began
    if child.returncode:
        raise Error(f"the import failed: {errors.decode().strip()}")
    await check_rows(table, rows)
    await settle(store.pids())
    return rows / seconds
