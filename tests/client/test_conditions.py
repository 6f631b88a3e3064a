"""Conditions, paths, decimals and sets, as a caller meets them on a real cluster."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from shardkv import ConditionFailed, F, InvalidRequest, NotFound, OutcomeUnknown, Unavailable
from shardkv_proto.operations import Status
from shardkv_proto.requests import Reply

MUG = {"sku": "mug", "price": Decimal("19.90"), "tags": {"red"}, "attrs": {"size": "M"}, "stock": 2}


@pytest.fixture
def products(make_table):
    table = make_table(hash="sku:str")
    table.put(MUG)
    return table


async def test_a_crowd_takes_exactly_the_stock_with_no_retries(aio_db, name):
    table = await aio_db.create_table(name, hash="sku:str")
    await table.put({"sku": "a", "stock": 1000})
    seen, refusals = [], []

    async def buy():
        try:
            while True:
                row = await table.update("a", add={"stock": -1}, where=F("stock") >= 1)
                seen.append(row["stock"])
        except ConditionFailed as failure:
            refusals.append(failure.row["stock"])

    await asyncio.gather(*(buy() for _ in range(32)))
    assert sorted(seen) == list(range(1000))
    assert refusals == [0] * 32


def test_a_failed_condition_writes_nothing_and_gives_the_row(products):
    row, never = products.get("mug"), [("attrs.size", "=", "L")]
    for write in (
        lambda: products.put({"sku": "mug"}, where=never),
        lambda: products.update("mug", add={"stock": 1}, where=never),
        lambda: products.delete("mug", where=never),
        lambda: products.put({"sku": "mug"}, if_absent=True),
        lambda: products.delete("mug", if_version=row.version + 1, where=F("stock") == 2),
    ):
        with pytest.raises(ConditionFailed) as failure:
            write()
        assert (failure.value.row, failure.value.row.version) == (MUG, row.version)
        assert failure.value.index is None
    assert products.get("mug").version == row.version


def test_an_absent_row_has_no_fields(products):
    with pytest.raises(ConditionFailed, match="does not exist") as failure:
        products.update("cup", add={"stock": 1}, upsert=True, where=F("sku").exists())
    assert failure.value.row is None
    with pytest.raises(NotFound):
        products.update("cup", add={"stock": 1}, where=~F("sku").exists())
    products.put({"sku": "cup", "at": 5}, where=~F("at").exists() | (F("at") < 5))
    assert products.get("cup") == {"sku": "cup", "at": 5}


def test_put_and_delete_return_the_old_row(products):
    version = products.get("mug").version
    old = products.put({"sku": "mug", "stock": 0}, return_old=True)
    assert (old, old.version) == (MUG, version)
    assert products.put({"sku": "cup"}, return_old=True) is None
    assert products.delete("mug", return_old=True) == {"sku": "mug", "stock": 0}
    assert products.delete("mug", return_old=True) is None
    assert products.delete("cup") is None


def test_a_batch_says_which_write_failed(make_table):
    lines = make_table(hash="order:int", sort="line:int")
    lines.put({"order": 1, "line": 0, "total": 5})
    with (
        pytest.raises(ConditionFailed, match=r"^the delete of row \(1, 0\) in table") as failure,
        lines.atomic() as b,
    ):
        b.put({"order": 1, "line": 1}, where=~F("line").exists())
        b.update((1, 0), add={"total": 5}, where=F("total") == 5)
        b.delete((1, 0), where=F("total") == 5)
    assert (failure.value.index, failure.value.row["total"]) == (2, 10)
    with pytest.raises(InvalidRequest, match="'total'") as refusal, lines.atomic() as batch:
        batch.put({"order": 1, "line": 1})
        batch.update((1, 0), append={"total": [1]})
    assert (refusal.value.index, refusal.value.code) == (1, "wrong_type")
    assert list(lines.scan()) == [{"order": 1, "line": 0, "total": 5}]


def test_a_repeat_gets_the_row_that_the_first_attempt_found(db, make_table):
    table = make_table(hash="order:int", sort="line:int")
    table.put({"order": 1, "line": 0, "n": 1})
    clock_ms = db._driver.connection().feed.clock_ms()
    deletion, batched = (f"{clock_ms:016x}{n:016x}-0" for n in (1, 2))
    for _ in range(2):
        with pytest.raises(ConditionFailed) as failure, table.atomic(request_id=batched) as batch:
            batch.put({"order": 1, "line": 1})
            batch.delete((1, 0), where=~F("n").exists())
        assert (failure.value.index, failure.value.row["n"]) == (1, 1)
        assert table.delete((1, 0), return_old=True, request_id=deletion)["n"] == 1


def test_an_update_reaches_into_a_row(products):
    row = products.update(
        "mug",
        set={"attrs.colour": "red", F("sizes")["cm"]: F("stock") + 8},
        add={"price": Decimal("0.10"), "tags": {"sale"}, "stock": np.int64(-1)},
        append={"photos": ["a.jpg"]},
        default={"attrs.size": "S", "since": 2024},
    )
    assert row == products.get("mug")
    assert str(row.pop("price")) == "20.00"
    assert row == {
        "sku": "mug",
        "tags": {"red", "sale"},
        "attrs": {"size": "M", "colour": "red"},
        "stock": 1,
        "sizes": {"cm": 10},
        "photos": ["a.jpg"],
        "since": 2024,
    }
    products.update("mug", discard={"tags": {"red"}}, remove=["attrs.size", F("photos")[0]])
    assert list(products.scan(fields=["tags", "attrs.colour", "attrs.size", "photos"])) == [
        {"tags": {"sale"}, "attrs": {"colour": "red"}, "photos": []}
    ]


@pytest.mark.parametrize(
    ("changes", "message", "code"),
    [
        ({"add": {"price": Decimal("1E-40")}}, "'price'.*inexact", "out_of_range"),
        ({"add": {"price": 0.1}}, "'price'.*float to decimal", "wrong_type"),
        ({"set": {"attrs": {}, "attrs.size": "L"}}, "'attrs' and 'attrs.size'", "overlap"),
        ({"append": {"tags": ["a"]}}, "'tags'.*list to set", "wrong_type"),
        ({"add": {"tags": {1}}}, "'tags'.*set of int to a set of str", "wrong_type"),
    ],
)
def test_a_refused_update_names_the_field_and_writes_nothing(products, changes, message, code):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        products.update("mug", default={"seen": True}, **changes)
    assert refusal.value.code == code
    assert products.get("mug") == MUG


def test_a_range_deletion_follows_a_dotted_name(users):
    users.put_many({"id": n, "attrs": {"colour": "red" if n else "blue"}} for n in range(10))
    users.put({"id": 10, "attrs.colour": "red", "attrs": {"colour": "blue"}})
    assert users.delete_range(where=[("attrs.colour", "!=", "red")]) == 1
    assert users.get(0) is None


def test_decimal_keys_sort_by_value_and_pass_through_a_backup(db, make_table, tmp_path):
    table = make_table(range="at:decimal", split_at=[Decimal("0.5")])
    keys = [Decimal(text) for text in ("-10", "-9.99", "0", "1E-100", "2", "10", "1" * 38)]
    rows = [{"at": key, "price": Decimal("1.10"), "seen": {key}} for key in keys]
    table.put_many(reversed(rows))
    db.backup(tmp_path / "backup", [table.name])
    db.restore(tmp_path / "backup", {table.name: f"{table.name}_again"})
    assert repr(list(db.table(f"{table.name}_again").scan())) == repr(rows)
    assert table.get(Decimal("2.00")) == table.get(np.int64(2)) == rows[4]
    assert list(table.scan(gt=Decimal("-10.0"), lte=2)) == rows[1:5]
    with pytest.raises(InvalidRequest, match="takes decimal, not float"):
        table.get(2.0)


def test_a_data_frame_is_not_taken_for_the_names_of_its_columns(products):
    frame = pd.DataFrame({"mug": ["cup"]})
    with pytest.raises(InvalidRequest, match="data frame"):
        products.delete_many(frame)
    assert products.get_many(frame["mug"]) == [None]
    row = next(products.scan(limit=np.int64(1)))
    products.delete("mug", if_version=np.int64(row.version))
    assert products.count() == 0


def test_a_row_that_a_batch_has_expired_is_absent_for_the_rest_of_it(products):
    past = datetime(2000, 1, 1, tzinfo=UTC)
    with pytest.raises(NotFound), products.atomic() as batch:
        batch.put({"sku": "mug", "stock": 5}, ttl=past)
        batch.update("mug", add={"stock": 1})
    assert products.get("mug") == MUG
    with products.atomic() as batch:
        batch.put({"sku": "mug", "stock": 5}, ttl=past)
        batch.update("mug", add={"stock": 1}, upsert=True)
    assert products.get("mug") == {"sku": "mug", "stock": 1}


def test_a_counter_takes_no_condition_and_no_decimal(make_table):
    views = make_table(counters="id:str")
    for write in (
        lambda: views.update("a", add={"n": 1}, where=F("n") < 5),
        lambda: views.update("a", add={"n": Decimal(1)}),
        lambda: views.update("a", add={F("by")["day"]: 1}),
        lambda: views.delete("a", return_old=True),
    ):
        with pytest.raises(InvalidRequest, match="counter table"):
            write()
    assert views.update("a", add={"by.day": 1}) == {"id": "a", "by.day": 1}


async def test_a_call_has_a_timeout_of_its_own(scripted):
    for node in scripted.a, scripted.b:
        node.script = lambda request: Reply(Status.RETRY, "not now")
    table = await scripted.table(timeout=3600)
    for call in (
        table.get(1, timeout=0.05),
        table.get_many([1], timeout=0.05),
        table.put({"id": 1}, timeout=0.05),
        table.update(1, add={"n": 1}, timeout=0.05),
        table.delete(1, timeout=0.05),
        table.count(timeout=0.05),
        table.scan_page(timeout=0.05),
    ):
        with pytest.raises((Unavailable, OutcomeUnknown), match=r"unavailable for 0\.05 s"):
            await call
    with pytest.raises(InvalidRequest, match="positive number of seconds"):
        await table.get(1, timeout=0)
