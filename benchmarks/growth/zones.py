"""Puts and a move, with each node in a zone and a network namespace of its own.

It all runs in namespaces that end with it, so it needs no root and leaves the machine's network
alone. The client and the router are next to every node, so only the nodes' messages are delayed.
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import msgspec

from benchmarks import command, debian
from benchmarks.growth import plans
from benchmarks.growth.checks import check_copies
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.growth.network import NEAR, Switch, address_of
from shardkv import aio
from shardkv_deploy.bench.data import Dataset, rows_of
from shardkv_deploy.bench.driver import lasting, read_back
from shardkv_deploy.bench.store import Shardkv, Table
from shardkv_deploy.bench.workloads import Steps
from shardkv_proto.errors import Error, Unavailable

ROUND_TRIP_S = 0.002
ROUND_TRIPS_MAX = 1.25  # For a put. The switch's own lateness counts against it.
_ROWS = 200_000
_HOT_ROWS = 1_000
_NODES = 5  # Three, and one for each move.
_ROUTER = f"{address_of(NEAR)}:7400"
_SHARDKV = [sys.executable, "-P", "-m", "shardkv_cli"]
_ISOLATED = "unshare --map-root-user --net --pid --mount-proc --kill-child"
_READY_S = 60


async def zones(scale: Scale) -> Findings:
    _check_the_machine()
    with tempfile.TemporaryDirectory(prefix="shardkv-") as folder:
        arguments = sys.executable, "-m", __name__, folder, msgspec.json.encode(scale).decode()
        child = await asyncio.create_subprocess_exec(
            *_ISOLATED.split(), *arguments, stdout=subprocess.PIPE, env=command.environment()
        )
        try:
            assert child.stdout
            async for line in child.stdout:
                yield msgspec.json.decode(line, type=Finding)
            if await child.wait():
                raise Error("the run in the namespaces failed")
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            await child.wait()


def _check_the_machine() -> None:
    command.require("unshare", "nsenter", "ip")
    try:
        debian.run(*_ISOLATED.split(), "ip", "tuntap", "add", "mode", "tun")
    except Error as error:
        raise command.Missing(f"it needs user namespaces and /dev/net/tun ({error})") from error


async def _measure(switch: Switch, folder: Path, scale: Scale) -> Findings:
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("ab"))
        router = ["router", "--listen", _ROUTER, "--data", str(folder / "router"), "--insecure"]
        stack.callback(subprocess.Popen([*_SHARDKV, *router], stdout=log, stderr=log).kill)
        hosts = iter(range(NEAR + 1, NEAR + _NODES + 1))

        async def add_nodes(count: int) -> None:
            names = set()
            for host in [next(hosts) for _ in range(count)]:
                names.add(name := f"node{host}")
                node = ["node", "--name", name, "--zone", f"zone{host}", "--insecure"]
                node += ["--data", str(folder / name), "--routers", _ROUTER]
                node += ["--listen", f"{address_of(host)}:7410"]
                stack.enter_context(switch.running(host, [*_SHARDKV, *node], log))
            await _await_nodes(db, names)

        async with aio.connect(_ROUTER, timeout=_READY_S) as db:
            await add_nodes(3)
            store, rows = Shardkv(db, partitions=1), scale.of(_ROWS, least=_HOT_ROWS)
            table = await store.create_table(ordered=False)
            await store.load(table, rows_of(range(rows)))
            switch.round_trip_s.value = ROUND_TRIP_S
            title = f"{1e3 * ROUND_TRIP_S:g} ms between zones"
            await add_nodes(1)
            run = await plans.carry_out(db, await plans.drain_leader(db))
            for finding in plans.judge(f"a move with {title}", run):
                yield finding
            await add_nodes(1)
            run = await plans.carry_out(db, await plans.drain_leader(db), plans.UNTHROTTLED)
            yield Finding("the same, unthrottled", run.mb / run.moving_s, "MB/s")
            await read_back(table, rows)
            near_s, far_s = await _lone_puts(switch, table, scale)
            await check_copies(db)
    yield Finding("a lone put with no delay", 1e3 * near_s, "ms")
    yield Finding(f"a lone put with {title}", 1e3 * far_s, "ms")
    trips = (far_s - near_s) / ROUND_TRIP_S
    yield Finding("the difference", trips, "round trips", ROUND_TRIPS_MAX)


async def _await_nodes(db: aio.Database, names: set[str]) -> None:
    going = lasting(_READY_S)
    while going():
        with suppress(Unavailable):
            if names <= {node.name for node in (await db.status()).nodes if node.state == "up"}:
                return
        await asyncio.sleep(0.1)
    raise Error("a node has not joined")


async def _lone_puts(switch: Switch, table: Table, scale: Scale) -> tuple[float, float]:
    """The median latencies without the delay and with it, which take turns."""
    steps = Steps(table, Dataset(_HOT_ROWS))
    took: dict[float, list[float]] = {0.0: [], ROUND_TRIP_S: []}
    for delay_s in [*took] * scale.rounds:
        switch.round_trip_s.value, going = delay_s, lasting(scale.seconds / 4)
        while going():
            began = time.perf_counter()
            await steps.put()
            took[delay_s].append(time.perf_counter() - began)
    await steps.check()
    return median(took[0.0]), median(took[ROUND_TRIP_S])


async def _report(switch: Switch, folder: Path, scale: Scale) -> None:
    async for finding in _measure(switch, folder, scale):
        print(msgspec.json.encode(finding).decode(), flush=True)


if __name__ == "__main__":
    _scale = msgspec.json.decode(sys.argv[2], type=Scale)
    command.run(_report(Switch(NEAR + _NODES), Path(sys.argv[1]), _scale))
