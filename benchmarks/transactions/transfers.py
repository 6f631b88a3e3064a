"""Transfers between random accounts. The stores take turns, and every balance is checked."""

import argparse
from contextlib import AsyncExitStack
from random import Random

from benchmarks import command
from benchmarks.growth.findings import Finding
from benchmarks.transactions.banks import OPENING_BALANCE, STORES, Bank
from benchmarks.transactions.measuring import Run, measure, rate
from shardkv_deploy.bench.workloads import WrongAnswer
from shardkv_proto.errors import Error

ETCD_TIMES_LEAST = 1.5
HOT_ACCOUNTS = 10
MANY, LONE, HOT = "transfers", "a lone transfer", "transfers among ten rows"

Runs = dict[tuple[str, str], list[Run]]  # By workload and store.


class _Ledger:
    """What a bank must hold, after the transfers that it has acknowledged."""

    def __init__(self, bank: Bank, accounts: int) -> None:
        self._bank, self._random = bank, Random(1)
        self._expected = [OPENING_BALANCE] * accounts

    async def transfer(self, caller: int) -> int:
        expected, accounts = self._expected, len(self._expected)
        payer = self._random.randrange(accounts)
        payee = (payer + self._random.randrange(1, accounts)) % accounts
        attempts = await self._bank.transfer(caller, payer, payee)
        expected[payer] -= 1
        expected[payee] += 1
        return attempts

    async def check(self, store: str) -> None:
        if await self._bank.balances() != self._expected:
            raise WrongAnswer(f"a read of all the balances in {store}")


async def run(options: argparse.Namespace, versions: dict[str, str]) -> Runs:
    rows, callers = max(options.rows, HOT_ACCOUNTS + 1), options.callers
    workloads = {MANY: (rows, callers), LONE: (rows, 1), HOT: (HOT_ACCOUNTS, callers)}
    async with AsyncExitStack() as stack:
        stores, ledgers = {}, {}
        for name in options.stores:
            command.note(f"starting {name}")
            try:
                store = stores[name] = await stack.enter_async_context(STORES[name](callers))
            except command.Missing as reason:
                command.note(f"  left out: {reason}")
                continue
            versions[name] = store.version
            for accounts in rows, HOT_ACCOUNTS:
                ledgers[name, accounts] = _Ledger(await store.open_bank(accounts), accounts)
        if not (names := list(stores)):
            raise Error("no store is left to measure")
        runs: Runs = {(workload, name): [] for workload in workloads for name in names}
        for number in range(options.rounds):
            first = number % len(names)
            for workload, (accounts, count) in workloads.items():
                for name in names[first:] + names[:first]:
                    store, title = stores[name], f"{name:9}{workload:25}"
                    if store.get_ready:
                        await store.get_ready()
                    call = ledgers[name, accounts].transfer
                    done = await measure(title, call, store.pids(), count, options.seconds)
                    runs[workload, name].append(done)
        for (name, _), ledger in ledgers.items():
            await ledger.check(name)
    return runs


def verdicts(runs: Runs) -> list[Finding]:
    def against(
        title: str, ours: str, other: tuple[str, str], least: float | None
    ) -> list[Finding]:
        if (ours, "shardkv") not in runs or other not in runs:
            return []
        return [
            Finding(title, rate(runs[ours, "shardkv"]) / rate(runs[other]), "times", None, least)
        ]

    return [
        *against("transfers, against etcd", MANY, (MANY, "etcd"), ETCD_TIMES_LEAST),
        *against("transfers, against PostgreSQL", MANY, (MANY, "postgres"), None),
        *against("among ten rows, against etcd", HOT, (HOT, "etcd"), None),
        # Throughput has collapsed if many callers get less done than one would.
        *against("among ten rows, against a lone caller", HOT, (LONE, "shardkv"), 1),
    ]
