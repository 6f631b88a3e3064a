"""Money moves among the accounts of two tables, and each transfer leaves a receipt in a third.

Every audit must find the same total. In the end the receipts must be those of the transfers that
committed, and must explain each balance.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shardkv import ConditionFailed, Database, F, OutcomeUnknown, Row, Table, Transaction
from shardkv_deploy.chaos.workloads.base import Caller, Workload, complain
from shardkv_deploy.chaos.workloads.counters import REMEMBERED_SECONDS

ACCOUNTS = 12  # The even ones are in one table, and the odd ones in the other.
OPENING_BALANCE = 100
AMOUNT_MAX = 80
SHARES = {"read and put": 4, "update": 4, "audit": 1, "snapshot": 1}


class Transfer(NamedTuple):
    serial: int
    source: int
    target: int
    amount: int


class Overdrawn(Exception):
    pass


class Books:
    """The three tables, as one client has them."""

    def __init__(self, db: Database, name: str) -> None:
        self.accounts = db.table(name), db.table(f"{name}_hash")
        self.receipts = db.table(f"{name}_receipts")

    def read_and_put(self, transfer: Transfer, tx: Transaction) -> None:
        for account, change in _changes(transfer):
            table = self.accounts[account % 2]
            row = tx.get(table, account)
            if not row or row["balance"] + change < 0:
                raise Overdrawn
            tx.put(table, row | {"balance": row["balance"] + change})
        tx.put(self.receipts, transfer._asdict())

    def update(self, transfer: Transfer, tx: Transaction) -> None:
        """It reads nothing, and the write that may fail comes last."""
        tx.put(self.receipts, transfer._asdict(), if_absent=True)
        for account, change in _changes(transfer):
            table = self.accounts[account % 2]
            tx.update(table, account, add={"balance": change}, where=F("balance") >= -change)

    def balances(self, scan: Callable[[Table], Iterable[Row]]) -> dict[int, int]:
        return {row["account"]: row["balance"] for table in self.accounts for row in scan(table)}


class Bank(Workload):
    pause_seconds = 0.06

    def create(self, db: Database) -> Table:
        even = db.create_table(self.name, range="account:int", split_at=[ACCOUNTS // 2])
        odd = db.create_table(f"{self.name}_hash", hash="account:int", partitions=3)
        db.create_table(f"{self.name}_receipts", range="serial:int")
        for first, table in enumerate([even, odd]):
            table.put_many(
                {"account": account, "balance": OPENING_BALANCE}
                for account in range(first, ACCOUNTS, 2)
            )
        self._settled: dict[int, bool] = {}  # By serial: whether a transfer in doubt committed.
        return even

    def step(self, caller: Caller) -> None:
        random, db = caller.random, caller.db
        kind = random.choices(list(SHARES), list(SHARES.values()))[0]
        if kind in ("audit", "snapshot"):
            self.attempt(caller.name, None, kind, partial(self._audit, db, kind))
            return
        source, target = random.sample(range(ACCOUNTS), 2)
        transfer = Transfer(next(self.serials), source, target, random.randint(1, AMOUNT_MAX))
        entry = self.attempt(caller.name, transfer, kind, partial(self._pay, db, kind, transfer))
        if entry.outcome == "unknown" and random.random() < 0.5:
            self._settle(db, transfer, entry.result)

    def _pay(self, db: Database, kind: str, transfer: Transfer) -> bool:
        books = Books(db, self.name)
        try:
            db.transact(partial(books.update if kind == "update" else books.read_and_put, transfer))
        except (ConditionFailed, Overdrawn):
            return False
        return True

    def _audit(self, db: Database, kind: str) -> dict[int, int]:
        books = Books(db, self.name)
        if kind == "audit":
            return db.transact(lambda tx: books.balances(tx.scan))
        with db.snapshot(*books.accounts) as snapshot:
            return books.balances(lambda table: table.scan(at=snapshot))

    def _settle(self, db: Database, transfer: Transfer, request_id: str) -> None:
        with suppress(OutcomeUnknown):
            self._settled[transfer.serial] = db.settle(request_id) is not None

    def check(self) -> Iterator[str]:
        wrong = [
            f"{e.call} by {e.caller} at {e.start:.2f}"
            for e in self.history
            if e.outcome == "ok" and not e.key and not _adds_up(e.result)
        ]
        yield from complain("audits that do not add up", wrong)
        yield from self._settle_the_rest()
        books = Books(self.db, self.name)
        receipts = {Transfer(**row) for row in books.receipts.scan()}
        fates = {  # None for a transfer that may rightly have gone either way.
            e.key: self._settled.get(e.key.serial) if e.outcome == "unknown" else e.result is True
            for e in self.history
            if e.key
        }
        lost = [each for each, fate in fates.items() if fate and each not in receipts]
        yield from complain("transfers that committed and have no receipt", lost)
        refused = [each for each in receipts if fates.get(each, False) is False]
        yield from complain("receipts of transfers that were refused", refused)
        expected = Counter(dict.fromkeys(range(ACCOUNTS), OPENING_BALANCE))
        for receipt in receipts:
            expected.update(dict(_changes(receipt)))
        balances = books.balances(lambda table: table.scan())
        unexplained = [each for each in expected if balances.get(each) != expected[each]]
        yield from complain("accounts whose balance the receipts do not explain", unexplained)
        yield from complain("accounts overdrawn", [a for a in balances if balances[a] < 0])

    def _settle_the_rest(self) -> Iterator[str]:
        doubts = [entry for entry in self.history if entry.outcome == "unknown"]
        for entry in doubts:
            if entry.key.serial not in self._settled:
                self._settle(self.db, entry.key, entry.result)
        recent = [e.key for e in doubts if self.clock() - e.start < REMEMBERED_SECONDS]
        unsettled = [each for each in recent if each.serial not in self._settled]
        yield from complain("transfers still in doubt in a healthy cluster", unsettled)


def _changes(transfer: Transfer) -> list[tuple[int, int]]:
    return [(transfer.target, transfer.amount), (transfer.source, -transfer.amount)]


def _adds_up(balances: dict[int, int]) -> bool:
    total, lowest = sum(balances.values()), min(balances.values(), default=0)
    return (len(balances), total) == (ACCOUNTS, ACCOUNTS * OPENING_BALANCE) and lowest >= 0
