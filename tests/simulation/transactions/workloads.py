"""What the simulator's clients do in transactions. A subclass gives their bodies."""

from functools import partial
from itertools import count

from shardkv.internal.retry import parse_name
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.errors import OutcomeUnknown
from shardkv_proto.operations import request_time_ms
from tests.simulation.clients import SimulatedClient
from tests.simulation.history import GROUPS
from tests.simulation.transactions.records import SCRATCH, Declined, Plain, Row, Saw, rows_of
from tests.simulation.transactions.replay import check_lists, replay
from tests.simulation.world import SimulationFailure


class Transactions:
    """Two callers share a client, so that their commits share requests. One more keeps dying."""

    PLAIN_SHARE = 0.25

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._records, self._random = cluster.records, cluster.world.random
        self._rows = rows_of(cluster.TABLES)
        self._random.shuffle(self._rows)
        if cluster.has_unique_index:
            self._rows.sort(key=lambda row: row.table != "u" or row.key > 30)
        self._width = self._random.choice([3, 6, 12])
        self._erased = set()

    def _in_use(self):
        return self._rows[: self._width]

    def _row(self):
        return self._random.choice(self._in_use())

    def activities(self):
        return [partial(self._work, callers=2), self._work, self._keep_dying]

    def _work(self, client, callers=1):
        yield from self._cluster.await_tables(client)
        while self._cluster.is_working:
            tasks = [client.loop.create_task(self._call(client)) for _ in range(callers)]
            while tasks:
                yield tasks.pop()
            yield self._random.choice([0, 0, 0, 0.02, 0.2])

    def _keep_dying(self, supervisor):
        cluster = self._cluster
        while cluster.is_working:
            client = SimulatedClient(cluster, f"mortal{len(self._records.all)}")
            client.take_map(supervisor.map.revision, dict(supervisor.map.encoded))
            if set(cluster.TABLES) <= client.map.tables.keys():
                task = client.loop.create_task(self._records.transact(client, self._body()))
                yield self._random.uniform(0, 0.03)
                if not task.done():
                    self._world.mark("client died")
            client.crash()
            yield self._random.expovariate(1 / 0.5)

    async def _call(self, client):
        records, chance = self._records, self._world.chance
        if chance(self.PLAIN_SHARE):
            await records.plainly(client, self._plain_call)
            return
        record = await (records.transact if chance(0.7) else records.once)(client, self._body())
        if isinstance(record.error, OutcomeUnknown) and chance(0.6):
            resends = record.can_be_resent and chance(0.5)
            await (records.resend if resends else records.settle)(client, record)
        await self._cluster.look_up(client, record)

    def _body(self):
        """It may dawdle until its reads are older than the history, or use the scratch table."""
        random, chance = self._random, self._world.chance
        pause_s = random.choice([0.01, 0.01, 0.05, 0.1, 3]) if chance(0.08) else 0
        scratch = Row(SCRATCH, 0, random.randrange(3)) if chance(0.5) else None
        is_first = chance(0.5)

        async def use_scratch(tx):
            if chance(0.3):
                await tx.get(scratch)
            else:
                tx.put(scratch)

        async def body(tx):
            uses_scratch = scratch and SCRATCH in tx.client.map.tables
            if uses_scratch and is_first:
                await use_scratch(tx)
            await self._transaction(tx)
            if pause_s:
                await tx.sleep(pause_s)
            if uses_scratch and not is_first:
                await use_scratch(tx)

        return body

    def final_activity(self, client):
        yield from self._cluster.await_tables(client)
        yield client.loop.create_task(self._conclude(client))
        while self._cluster.leftovers():
            yield 0.05

    async def _conclude(self, client):
        records = self._records
        for record in list(records.all):
            if isinstance(record.error, OutcomeUnknown) and not isinstance(record.attempt, Plain):
                await records.settle(client, record)
                if record.error and not self._may_be_forgotten(client, record):
                    raise SimulationFailure(f"{record} cannot be settled in a healed cluster")

        async def touch_everything(tx):
            await self._read_everything(tx)
            for row in self._rows:
                tx.add(row, 0)

        last = await records.transact(client, touch_everything)
        if isinstance(last.error, OutcomeUnknown) and self._cluster.may_forget_outcomes:
            # A handover left it in doubt, at a node whose clock is off by more than the retention.
            last = await records.transact(client, touch_everything)
        if last.outcome != "committed":
            raise SimulationFailure(f"a healed cluster does not commit: {last.error!r}")

    def _may_be_forgotten(self, client, record):
        """An outcome is kept with its home's table, and outlives one cutover of that."""
        home = record.drafts[0][0].name
        if home == SCRATCH or self._cluster.may_forget_outcomes:
            return True
        sent_ms = request_time_ms(parse_name(record.error.request_id).request_id)
        return sent_ms < client.map.tables[home].cutover.since_ms

    async def _read_everything(self, tx):
        return [each for name in self._cluster.TABLES for each in (await tx.scan(name)).values()]

    def check(self):
        replay(self._records.all, self._cluster.truth, self._erased)

    async def _scan_around(self, tx, row, **options):
        low, high = row.key - self._random.choice([0, 20]), row.key + self._random.choice([1, 50])
        return await tx.scan(row.table, row.group, low, high, **options)


class ListAppend(Transactions):
    """New rows keep coming into use, where earlier scans found none."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._elements = count(1)

    def _in_use(self):
        first = min(len(self._records.all) // 6, len(self._rows) - self._width)
        return self._rows[first : first + self._width]

    async def _plain_call(self, tx):
        if self._world.chance(0.6):
            await tx.get(self._row())
        else:
            tx.append(self._row(), next(self._elements))

    async def _transaction(self, tx):
        for _ in range(self._random.randint(1, 4)):
            row, element = self._row(), next(self._elements)
            match self._random.choice(["get", "get", "scan", "append", "append", "put"]):
                case "get":
                    await tx.get(row)
                case "scan":
                    await self._scan_around(tx, row)
                case "append":
                    tx.append(row, element)
                case "put":
                    old = await tx.get(row) or {}
                    tx.put(row, element, items=[*old.get("items", ()), element])
        if self._world.chance(0.05):
            raise Declined

    def check(self):
        check_lists(self._records.all)
        super().check()


class Bank(Transactions):
    """An account with no row holds nothing, and any may be overdrawn a little. The total is 0."""

    OVERDRAFT = 50

    async def _plain_call(self, tx):
        tx.add(self._row(), 0)

    async def _transaction(self, tx):
        source, target = self._random.sample(self._in_use(), 2)
        amount = self._random.randint(1, 30)
        match self._random.choice(["put", "put", "update", "update", "close", "audit"]):
            case "put":
                for row, change in (source, -amount), (target, amount):
                    if (balance := _balance(await tx.get(row)) + change) < -self.OVERDRAFT:
                        raise Declined
                    tx.put(row, n=balance)
            case "update":
                tx.add(target, amount)
                tx.add(source, -amount, least=amount - self.OVERDRAFT)
            case "close":
                if (balance := _balance(await tx.get(source))) >= 0:
                    tx.delete(source)
                    tx.add(target, balance)
            case "audit":
                await self._read_everything(tx)

    def check(self):
        for record in self._records.all:
            seen = {r: f for s in record.steps if isinstance(s, Saw) for r, f in s.fields.items()}
            if record.outcome == "committed" and len(seen) == len(self._rows):
                self._world.mark("audit")
                balances = [*map(_balance, seen.values())]
                if sum(balances) or min(balances) < -self.OVERDRAFT:
                    raise SimulationFailure(f"the audit in {record} found {balances}")
        super().check()


def _balance(fields):
    return fields["n"] if fields else 0


class Medley(Transactions):
    """Any steps at all, on rows that come, go and expire. Only the replay can judge those."""

    def activities(self):
        return [*super().activities(), self._erase]

    def _erase(self, client):
        yield self._random.uniform(0, 2 * self._cluster.fault_s)
        if self._cluster.is_working:
            group = self._random.choice(GROUPS)
            self._erased = {row for row in rows_of("u") if row.group == group}
            yield from client.delete_range(self._cluster.metadata.map.tables["u"], prefix=group)

    async def _plain_call(self, tx):
        self._write(tx, self._random.choice(["put", "add", "delete"]))

    def _write(self, tx, kind):
        random, row = self._random, self._row()
        least = random.choice([None, None, None, 1, 3])
        match kind:
            case "put":
                ttl = random.choice([None, None, 0.02, 0.3])
                fields = {"n": random.randrange(6), "name": random.choice([None, 1, 2])}
                tx.put(row, if_absent=self._world.chance(0.15), ttl=ttl, **fields)
            case "add":
                tx.add(row, random.choice([-1, 1]), least)
            case "delete":
                tx.delete(row, least)
            case "check":
                tx.check(row, least)

    async def _transaction(self, tx):
        random = self._random
        for _ in range(random.randint(1, 4)):
            match random.choice(["get", "scan", "put", "put", "add", "add", "delete", "check"]):
                case "get":
                    table = self._row().table
                    await tx.get_many([row for row in self._in_use() if row.table == table][:3])
                case "scan":
                    await self._scan_around(
                        tx,
                        self._row(),
                        least=random.choice([None, 3]),
                        limit=random.choice([None, 1, 2]),
                        reverse=self._world.chance(0.3),
                    )
                case kind:
                    self._write(tx, kind)

    def check(self):
        super().check()
        truth = self._cluster.truth
        for version in {each.version for each in truth.changes if self._cluster.has_unique_index}:
            rows = [*map(fields_of, truth.rows("u", version).values())]
            names = [row["name"] for row in rows if row.get("name")]
            if len(set(names)) < len(names):
                raise SimulationFailure(f"two rows share a unique name at {version}: {rows}")


WORKLOADS = [ListAppend, Bank, Medley]
