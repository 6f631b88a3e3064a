"""Running transactions and plain calls, and keeping a record of each."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from textwrap import shorten
from typing import NamedTuple

from shardkv import F
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import unwrap
from shardkv.internal.scans.plan import plan_scan
from shardkv.internal.transactions.attempt import Attempt
from shardkv.internal.transactions.settling import settle
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.errors import (
    TAKEN,
    ConditionFailed,
    Conflict,
    Error,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    Unavailable,
)
from tests.simulation.history import BY_GROUP, BY_RANGE, GROUPS, KEYS
from tests.simulation.indexes import TAGS
from tests.simulation.world import SimulationFailure

SCRATCH = "x"  # A table that is dropped again and again, so that nothing in it is judged.


class Row(NamedTuple):
    table: str
    group: int
    key: int

    def __str__(self):
        return f"{self.table}/{self.group}/{self.key}"

    __repr__ = __str__

    def key_in(self, schema):
        return [getattr(self, name) for name in schema.names]


def rows_of(tables):
    return [Row(table, group, key) for table in tables for group in GROUPS for key in KEYS]


class Saw(NamedTuple):
    fields: dict  # By row: its fields, or None if it was absent or filtered out.
    least: int | None = None  # The filter, on `n`.


class Wrote(NamedTuple):
    row: Row
    holds: Callable  # Both take the fields before, or None.
    after: Callable
    element: int | None = None  # What it appended.


class Declined(Exception):
    """The application's own reason to give a transaction up."""


def has_least(fields, least):
    return least is None or bool(fields and "n" in fields and fields["n"] >= least)


def _where(least):
    return None if least is None else F("n") >= least


class Record:
    """One attempt, with the calls that a workload makes in it. Each row says who wrote it last."""

    def __init__(self, serial, client, attempt):
        self.serial, self.client, self.attempt = serial, client, attempt
        self.steps, self.drafts = [], []
        self.outcome, self.error, self.version = "aborted", None, 0
        self.reads_held = False  # It wrote nothing, but its caller was told that.
        self.can_be_resent = True  # It has read nothing, and its tables last.
        self.request_id = None  # Under which it was sent again.
        self.start = self.end = client.world.now
        self.mark = {"by": serial, "tag": TAGS[serial % len(TAGS)]}

    def __str__(self):
        steps = [
            f"wrote {step.row}" if isinstance(step, Wrote) else f"read {[*step.fields]}"
            for step in self.steps
        ]
        shown = shorten(", ".join(steps), 150)
        return f"attempt {self.serial} ({self.outcome} {self.error or self.version}: {shown})"

    @property
    def written(self):
        return [step for step in self.steps if isinstance(step, Wrote)]

    def _table(self, name):
        return self.client.map.table(name)

    def _note(self, row, step):
        self.can_be_resent &= isinstance(step, Wrote) and row.table != SCRATCH
        if row.table != SCRATCH:
            self.steps.append(step)

    async def sleep(self, seconds):
        awake = self.client.loop.create_future()
        self.client.later(seconds, awake.set_result, None)
        await awake

    async def get(self, row):
        return (await self.get_many([row]))[0]

    async def get_many(self, rows):
        """Of one table."""
        table = self._table(rows[0].table)
        positions = [table.schema.position(row.key_in(table.schema)) for row in rows]
        stored = await self.attempt.get_many(table, positions)
        found = [fields_of(each) if each else None for each in stored]
        self._note(rows[0], Saw(dict(zip(rows, found, strict=True))))
        return found

    async def scan(self, name, group=None, low=0, high=100, least=None, **options):
        """By row. Whatever the table's key cannot make an interval of is left out of the scan."""
        table = self._table(name)
        schema, covered = table.schema, rows_of([name])
        if schema == BY_GROUP and group is not None:
            options["prefix"], covered = group, [row for row in covered if row.group == group]
        if schema == BY_RANGE or "prefix" in options:
            options |= {"gte": low, "lt": high}
            covered = [row for row in covered if low <= row.key < high]
        reader, found = self.attempt.scan(plan_scan(table, options | {"where": _where(least)})), []
        while True:
            found += [(Row(name, each["group"], each["key"]), dict(each)) for each in reader.rows]
            if reader.ended:
                break
            await reader.fetch()
        covered.sort(key=lambda row: schema.position(row.key_in(schema)))
        covered = covered[::-1] if options.get("reverse") else covered
        fields = dict(found)
        if [row for row, _ in found] != [row for row in covered if row in fields]:
            raise SimulationFailure(f"a scan of {covered} gave {found}")
        if len(found) == options.get("limit"):
            covered = covered[: covered.index(found[-1][0]) + 1]
        self._note(Row(name, group, low), Saw({row: fields.get(row) for row in covered}, least))
        return fields

    def put(self, row, element=None, *, if_absent=False, ttl=None, **fields):
        new = {"group": row.group, "key": row.key} | fields | self.mark
        draft = drafts.put(self._table(row.table).schema, new, if_absent=if_absent, ttl=ttl)
        self._write(
            draft, Wrote(row, lambda old: not (old and if_absent), lambda old: new, element)
        )

    def add(self, row, amount, least=None):
        def change(old):
            return {"n": old.get("n", 0) + amount}

        self._update(row, least, change, None, add={"n": amount})

    def append(self, row, element):
        def change(old):
            return {"items": [*old.get("items", ()), element]}

        self._update(row, None, change, element, append={"items": [element]})

    def _update(self, row, least, change, element, **options):
        def after(old):
            old = old or {"group": row.group, "key": row.key}
            return old | change(old) | self.mark

        options |= {"set": self.mark, "upsert": True, "where": _where(least)}
        draft = self._draft(drafts.update, row, **options)
        self._write(draft, Wrote(row, lambda old: has_least(old, least), after, element))

    def delete(self, row, least=None):
        draft = self._draft(drafts.delete, row, where=_where(least))
        self._write(draft, Wrote(row, lambda old: has_least(old, least), lambda old: None))

    def check(self, row, least=None):
        """Without `least`, that it is absent."""
        draft = self._draft(drafts.check, row, where=_where(least), if_absent=least is None)
        holds = (lambda old: not old) if least is None else (lambda old: has_least(old, least))
        self._write(draft, Wrote(row, holds, lambda old: old))

    def _draft(self, make, row, **options):
        schema = self._table(row.table).schema
        return make(schema, row.key_in(schema), **options)

    def _write(self, draft, step):
        self.drafts.append((table := self._table(step.row.table), draft))
        self.attempt.write(table, draft)
        self._note(step.row, step)


class Plain:
    """In place of an attempt, for one get or one write outside any transaction."""

    def __init__(self, client):
        self._client, self._write = client, None

    async def get_many(self, table, positions):
        return await self._client.dispatcher.get_many(table, positions, False)

    def write(self, table, draft):
        self._write = table, [draft]

    async def commit(self):
        if not self._write:
            return 0
        return unwrap((await self._client.dispatcher.write_many(*self._write))[0]).version


class Records:
    """The coroutines take a `body`, which is an async function of a `Record`."""

    def __init__(self, world):
        self.all = []
        self.acknowledged = 0  # The highest version of a write that has been.
        self._world, self._serials = world, count(1)

    async def plainly(self, client, body):
        return await self._attempt(client, body, Plain(client))

    async def once(self, client, body):
        return await self._attempt(client, body, Attempt(client.dispatcher))

    async def transact(self, client, body):
        record = await self.once(client, body)
        with suppress(Conflict):
            while isinstance(record.error, Conflict):
                record = await self._attempt(client, body, await record.attempt.retry(record.error))
        return record

    async def _attempt(self, client, body, attempt):
        self.all.append(record := Record(next(self._serials), client, attempt))
        try:
            await body(record)
        except Declined as declined:
            await self._conclude(record, attempt.abort(declined), is_commit=False)
        except Error as error:
            self._fail(record, error)
        else:
            record.outcome = "unknown"  # For good, if the client dies.
            await self._conclude(record, attempt.commit())
        return record

    async def _conclude(self, record, work, is_commit=True):
        try:
            version = await work
        except Error as error:
            self._fail(record, error)
            record.reads_held = isinstance(error, ConditionFailed) and not record.request_id
        else:
            self._succeed(record, version if is_commit else None)
            record.reads_held = not is_commit

    def _succeed(self, record, version):
        record.outcome = "aborted" if version is None else "committed"
        record.error, record.version, record.end = None, version or 0, self._world.now
        if any(step.after(None) for step in record.written):
            self.acknowledged = max(self.acknowledged, record.version)
        self._mark(record)

    def _fail(self, record, error):
        is_in_order = (
            isinstance(error, Conflict | Unavailable | OutcomeUnknown | ConditionFailed)
            or (isinstance(error, NotFound) and repr(SCRATCH) in str(error))
            or (isinstance(error, InvalidRequest) and "open it again" in str(error))
        )
        if not is_in_order:
            raise SimulationFailure(f"{record} ended in {error!r}")
        record.outcome = "unknown" if isinstance(error, OutcomeUnknown) else "aborted"
        record.error, record.end = error, self._world.now
        self._mark(record)

    def _mark(self, record):
        kind = "plain" if isinstance(record.attempt, Plain) else "transaction"
        fate = type(record.error).__name__ if record.error else record.outcome
        fate = "value taken" if getattr(record.error, "code", "") == TAKEN else fate
        self._world.mark(f"{kind}: {fate}", self._world.trace and f"{record.client.name} {record}")

    async def settle(self, client, record):
        """Find out what became of a transaction in doubt, if that can be done now."""
        with suppress(OutcomeUnknown):
            self._succeed(record, await settle(client.dispatcher, record.error.request_id))
            self._world.mark(f"settled: {record.outcome}")

    async def resend(self, client, record):
        """Likewise, by sending its writes again."""
        record.request_id = record.error.request_id
        attempt = Attempt(client.dispatcher, name=drafts.name(record.request_id))
        for table, draft in record.drafts:
            attempt.write(table, draft)
        await self._conclude(record, attempt.commit())
        self._world.mark(f"resent: {record.outcome}")
