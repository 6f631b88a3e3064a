import argparse
import asyncio
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from statistics import median

import msgspec

from benchmarks import command
from benchmarks.growth import (
    before,
    bulk,
    cold,
    conditions,
    controller,
    costs,
    feed,
    history,
    imports,
    indexes,
    loads,
    moves,
    planner,
    sampling,
    steady,
    zones,
)
from benchmarks.growth.findings import Finding, Findings, Scale, cells
from benchmarks.report import table
from benchmarks.results import Machine
from shardkv_deploy.chaos import failover
from shardkv_proto.errors import Error


async def pauses(scale: Scale) -> Findings:
    trials = await asyncio.to_thread(list, failover.measure(scale.rounds))
    for partitions, failure, seconds in trials:
        title = f"writes pause after {failure}, {partitions} partitions"
        yield Finding(f"{title}: median", median(seconds), "s")
        yield Finding(f"{title}: worst", max(seconds), "s")


PARTS: dict[str, Callable[[Scale], Findings]] = {
    "rows": costs.rows,
    "partitions": costs.partitions,
    "memory": bulk.memory,
    "move": bulk.move,
    "idle": costs.idle,
    "rebalance": bulk.rebalance,
    "plan-rate": moves.rate,
    "move-speed": moves.speed,
    "move-writes": moves.under_writes,
    "split": moves.split,
    "zones": zones.zones,
    "copies": loads.copies,
    "tenfold": loads.tenfold,
    "import": imports.imports,
    "nodes": costs.nodes,
    "controller": controller.controller,
    "planner": planner.planner,
    "failover": pauses,
    "indexes": indexes.indexes,
    "conditions": conditions.conditions,
    "sampling": sampling.sampling,
    "before": before.before,
    "history-disk": history.disk,
    "past": history.past,
    "feed": feed.feed,
    "idle-feed": feed.idle_feed,
    "cold": cold.cold,
    "hour": steady.hour,
}


async def measure(options: argparse.Namespace) -> None:
    scale = Scale(options.scale, options.seconds, options.rounds, options.before)
    machine = Machine.here()
    options.out.mkdir(parents=True, exist_ok=True)
    rows: list[list[str]] = []
    failed = []
    for part in options.parts:
        command.note(f"measuring {part}")
        began, findings = time.monotonic(), []
        try:
            async for finding in PARTS[part](scale):
                findings.append(finding)
                command.note("  " + "  ".join(cells(finding)))
        except command.Missing as reason:
            command.note(f"  left out: {reason}")
            rows.append([f"`{part}`", f"left out: {reason}", ""])
            continue
        except Exception as error:  # The other parts are still worth their time.
            if (task := asyncio.current_task()) and task.cancelling():  # By Ctrl-C.
                raise
            why = error if isinstance(error, Error) else traceback.format_exc()
            command.note(f"  failed: {why}")
            rows.append([f"`{part}`", "failed", ""])
            failed.append(part)
            continue
        command.note(f"  took {time.monotonic() - began:.0f} s")
        record = msgspec.json.encode({"machine": machine, "scale": scale, "findings": findings})
        (options.out / f"growth-{part}.json").write_bytes(msgspec.json.format(record))
        rows += map(cells, findings)
    print(f"{machine}.\n\n{table(['', 'Measured', 'Limit'], rows)}")
    if failed:
        raise Error(f"these parts failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-growth", description="Measure growth.")
    command.add_names(parser, "--parts", list(PARTS), [part for part in PARTS if part != "hour"])
    command.add_number(parser, "--scale", 1.0, 1)
    command.add_number(parser, "--seconds", 2.0, 600)
    command.add_number(parser, "--rounds", 3, 100)
    parser.add_argument(
        "--before", default="", metavar="PYTHON", help="that of an older checkout, for `before`"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="DIR")
    command.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
