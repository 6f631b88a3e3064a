"""`python -m tests.reshaping.walkthrough` measures the case in docs/performance.md."""

import csv
import gzip
import shlex
import time
from collections import Counter
from contextlib import contextmanager
from datetime import datetime

from shardkv_cli.commands.demo import DATA
from shardkv_deploy.testing import temporary_cluster
from tests.cli.running import Shell
from tests.reshaping.plans import carry_out, meanwhile

BATCH = 5
WATCH_SECONDS = 6


def read_flights():
    with gzip.open(DATA / "flights.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row.update(time_hour=datetime.fromisoformat(row["time_hour"]), flight=int(row["flight"]))
    return sorted(rows, key=lambda row: row["time_hour"])


@contextmanager
def replaying(db, flights):
    """Write the flights again in time order, and say how long the slowest batch took."""
    table, slowest = db.table("flights"), [0.0]

    def write(number):
        began, first = time.monotonic(), number * BATCH % len(flights)
        table.put_many(flights[first : first + BATCH])
        slowest[0] = max(slowest[0], time.monotonic() - began)

    with meanwhile(write):
        yield
    print(f"the slowest write took {slowest[0]:.2f} s")


def print_shares(db):
    rows, partitions = Counter(), db.table("flights").partitions()
    for partition in partitions:
        rows[partition.primary] += partition.rows
    largest = max(partition.rows for partition in partitions) / rows.total()
    led = ", ".join(f"{node} {count / rows.total():.0%}" for node, count in sorted(rows.items()))
    print(f"largest partition: {largest:.0%}; rows led: {led}")


def main():
    flights = read_flights()
    with temporary_cluster() as cluster, cluster.connect() as db:
        sh = Shell(SHARDKV_CLUSTER=cluster.address)
        sh.run("table create flights --hash carrier:str --sort time_hour:timestamp,flight:int")
        db.table("flights").put_many(flights)
        for _ in range(8):
            print_shares(db)
            with replaying(db, flights):
                time.sleep(WATCH_SECONDS)
                print(sh.run("hot flights").output)
                if not (spots := [spot for spot in sh.json("hot flights") if spot["key"]]):
                    return
                began, command = time.monotonic(), shlex.split(spots[0]["command"])[1:]
                plan = carry_out(sh, shlex.join(command))
                print(plan["reason"], f"{plan['forecast']['moved_bytes']:,} bytes")
                print(f"it took {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    main()
