"""A put that changes its row's indexed value, with a unique index and with a plain global one."""

import argparse
from itertools import count, product
from random import Random
from typing import Any

from benchmarks import command
from benchmarks.growth.findings import Finding
from benchmarks.stores import ours
from benchmarks.transactions.measuring import cpu_us, measure, rate
from benchmarks.transactions.transfers import Runs
from shardkv import aio
from shardkv_deploy.bench.workloads import WrongAnswer
from shardkv_proto.encoding.indexes import By

COST_TIMES_MAX = 1.5
_ROWS_MAX = 20_000
_DEFERRED_S = 0.75  # A unique index confirms its claims later, and either kind clears its outbox.
_PLACEMENTS: tuple[By, ...] = ("range", "hash")
_KINDS = {"global": False, "unique": True}


class _Users:
    def __init__(self, table: aio.Table, rows: int) -> None:
        self.table, self._rows = table, rows
        self._random, self._numbers = Random(1), count()

    def row(self, id: int) -> dict[str, Any]:
        email = f"{self._random.getrandbits(32):08x}.{next(self._numbers)}@example.com"
        return {"id": id, "email": email, "text": "x" * 200}

    async def put(self, caller: int) -> int:
        await self.table.put(self.row(self._random.randrange(self._rows)))
        return 1


def _workload(by: By) -> str:
    return f"a put, index by {by}"


async def run(options: argparse.Namespace, versions: dict[str, str]) -> Runs:
    rows, runs = min(options.rows, _ROWS_MAX), Runs()
    command.note("building the indexes")
    async with ours.start() as store:
        versions["shardkv"], subjects = store.version, {}
        for by, kind in product(_PLACEMENTS, _KINDS):
            users = _Users(await store.db.create_table(f"{kind}_{by}", hash="id:int"), rows)
            await users.table.put_many(map(users.row, range(rows)))
            await users.table.create_index(
                "by_email", on="email:str", scope="global", by=by, unique=_KINDS[kind]
            )
            subjects[_workload(by), kind] = users
        for number in range(options.rounds):
            for (workload, kind), users in list(subjects.items())[:: -1 if number % 2 else 1]:
                title, pids = f"{kind:9}{workload:25}", store.pids()
                done = await measure(
                    title, users.put, pids, options.callers, options.seconds, _DEFERRED_S
                )
                runs.setdefault((workload, kind), []).append(done)
        for users in subjects.values():
            found = await users.table.verify_index("by_email")
            if not found.ok or found.entries != rows:
                raise WrongAnswer(f"a check of the index of {users.table.name}")
    return runs


def verdicts(runs: Runs) -> list[Finding]:
    findings = []
    for workload in map(_workload, _PLACEMENTS):
        plain, unique = runs[workload, "global"], runs[workload, "unique"]
        for what, ratio in (
            ("time", rate(plain) / rate(unique)),
            ("CPU", cpu_us(unique) / cpu_us(plain)),
        ):
            title = f"{workload}, unique against global: {what}"
            findings.append(Finding(title, ratio, "times", COST_TIMES_MAX))
    return findings
