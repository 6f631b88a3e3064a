"""Tables whose rows are dataclasses, Structs and pydantic models."""

import enum
import re
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from mypy import api

from shardkv import ConditionFailed, F, InvalidRequest, ModelMismatch
from shardkv.internal.models import model_of
from shardkv_proto.encoding.schema import Schema


class State(enum.Enum):
    NEW = "new"


@dataclass
class Maker:
    id: UUID
    sizes: frozenset[int]


@dataclass
class AsDataclass:
    sku: str
    price: Decimal
    stock: int = 0
    tags: set[str] = field(default_factory=set)
    makers: list[Maker] = field(default_factory=list)
    by_year: dict[int, bytes] = field(default_factory=dict)
    state: State = State.NEW
    day: date | None = None
    at: datetime | None = None


class AsStruct(msgspec.Struct):
    sku: str
    price: Decimal
    stock: int = 0
    tags: set[str] = set()
    makers: list[Maker] = []
    by_year: dict[int, bytes] = {}
    state: State = State.NEW
    day: date | None = None
    at: datetime | None = None


class AsPydantic(pydantic.BaseModel):
    sku: str
    price: Decimal
    stock: int = 0
    tags: set[str] = set()
    makers: list[Maker] = []
    by_year: dict[int, bytes] = {}
    state: State = State.NEW
    day: date | None = None
    at: datetime | None = None


NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)
models = pytest.mark.parametrize("model", [AsDataclass, AsStruct, AsPydantic])


@models
def test_an_instance_is_stored_as_plain_values_and_comes_back(db, name, model):
    table = db.create_table(name, hash="sku:str", model=model)
    mug = model(
        sku="mug",
        price=Decimal("9.90"),
        stock=np.int64(3),
        tags={"red"},
        makers=[Maker(UUID(int=1), frozenset({2}))],
        by_year={2024: b"\xff"},
        day=NOON.date(),
        at=NOON,
    )
    table.put(mug)
    assert table.get("mug") == mug
    assert repr(db.table(name).get("mug")) == repr(
        {
            "sku": "mug",
            "price": Decimal("9.90"),
            "stock": 3,
            "tags": {"red"},
            "makers": [{"id": UUID(int=1), "sizes": {2}}],
            "by_year": {"2024": b"\xff"},
            "state": "new",
            "day": "2024-05-01",
            "at": NOON,
        }
    )


@models
async def test_every_call_takes_and_gives_the_model(db, aio_db, name, model):
    table = db.create_table(name, hash="sku:str", model=model)
    a, b, c = (model(sku=sku, price=Decimal(1)) for sku in "abc")
    table.create_index("by_price", on="price:decimal", scope="local")
    table.put_many([a, {"sku": "b", "price": 1}])
    with table.atomic() as batch:
        batch.put(c)
    assert table.get_many(["a", "z", "b"]) == [a, None, b]
    assert table.delete("b", return_old=True) == b
    assert table.put(c, return_old=True) == table.delete("c", return_old=True) == c
    assert list(table.scan()) == table.scan_page().rows == [a]
    assert list(table.query("by_price")) == table.query_page("by_price").rows == [a]
    with pytest.raises(ConditionFailed) as failure:
        table.delete("a", where=F("stock") > 0)
    assert failure.value.row == a

    awaited = await aio_db.table(name, model=model)
    assert [row async for row in awaited.scan()] == [await awaited.get("a")] == [a]
    assert (await awaited.update("a", add={"tags": {"sale"}})).tags == {"sale"}


@models
def test_what_does_not_fit_the_model_is_named(db, name, model):
    table = db.create_table(name, hash="sku:str", model=model)
    with pytest.raises(InvalidRequest, match=r"(?s)not a valid.*stock"):
        table.put({"sku": "a", "price": 1, "stock": "many"})
    with pytest.raises(InvalidRequest, match="not Maker"):
        table.put(Maker(UUID(int=1), frozenset()))
    with pytest.raises(InvalidRequest, match="whole rows"):
        table.scan(fields=["sku", "price"])
    assert table.count() == 0
    with pytest.raises(ModelMismatch, match=r"(?s)\('a'\).*price") as mismatch:
        table.update("a", add={"stock": 1}, upsert=True)
    assert mismatch.value.row == db.table(name).get("a") == {"sku": "a", "stock": 1}


@models
def test_defaults_are_stored_however_the_instance_was_made(db, name, model):
    table, plain = db.create_table(name, hash="sku:str", model=model), db.table(name)
    table.put(model(sku="a", price=Decimal(1)))
    whole = plain.get("a")
    assert (whole["stock"], whole["state"]) == (0, "new")
    table.put({"sku": "a", "price": 1})
    assert plain.get("a") == whole
    plain.put({"sku": "a", "price": 1})
    table.put(table.get("a"))
    assert plain.get("a") == whole


def test_the_defaults_of_nested_dataclasses_are_stored(db, name):
    @dataclass(frozen=True)
    class Size:
        name: str
        codes: frozenset[int] = frozenset({1})

    @dataclass
    class Shirt:
        sku: str
        usual: Size
        others: set[Size]

    table = db.create_table(name, hash="sku:str", model=Shirt)
    table.put({"sku": "a", "usual": {"name": "M"}, "others": [{"name": "M"}]})
    size = {"name": "M", "codes": {1}}
    assert db.table(name).get("a") == {"sku": "a", "usual": size, "others": [size]}


def test_stored_names_are_those_that_the_library_writes(db, name):
    class Renamed(msgspec.Struct, rename="camel"):
        the_key: int
        all_tags: set[str]

    class Aliased(pydantic.BaseModel):
        key: int = pydantic.Field(alias="theKey")
        tags: set[str] = pydantic.Field(alias="allTags")

    db.create_table(name, hash="theKey:int", model=Renamed).put(Renamed(1, {"a"}))
    aliased = db.table(name, model=Aliased)
    aliased.put(aliased.get(1))
    assert db.table(name).get(1) == {"theKey": 1, "allTags": {"a"}}


def dump(model, row):
    return model_of(model, Schema.parse(hash="sku:str")).dump(row)


@models
def test_a_field_that_the_model_lacks_is_refused_and_not_dropped(model):
    subclass = type("Sub", (model,), {"__annotations__": {"extra": int}, "extra": 0})
    subclass = dataclass(subclass) if model is AsDataclass else subclass
    row, maker = {"sku": "a", "price": Decimal(1)}, {"id": UUID(int=1), "sizes": [], "extra": 1}
    for given in row | {"extra": 1}, row | {"makers": [maker]}, subclass(**row, extra=1):
        with pytest.raises(InvalidRequest, match="has no field 'extra'"):
            dump(model, given)


def test_a_model_may_have_its_own_names_and_its_own_rule_for_others():
    class Tagged(msgspec.Struct, tag=True, rename="upper", omit_defaults=True):
        stock: int = 0

    class Aliased(pydantic.BaseModel):
        stock: int = pydantic.Field(alias="STOCK")

    class Lenient(pydantic.BaseModel, extra="ignore"):
        stock: int

    assert dump(Tagged, {"STOCK": 0}) == dump(Tagged, Tagged()) == {"type": "Tagged"}
    assert dump(Aliased, {"stock": 1}) == dump(Aliased, {"STOCK": 1}) == {"STOCK": 1}
    assert dump(Lenient, {"stock": 1, "extra": 2}) == {"stock": 1}


def test_a_field_of_any_type_keeps_its_sets_and_takes_the_times_of_pandas():
    @dataclass
    class Loose:
        value: Any

    given = {"tags": {1}, "at": pd.Timestamp(NOON), "none": pd.NaT}
    assert repr(dump(Loose, Loose(given))["value"]) == repr({"tags": {1}, "at": NOON, "none": None})


def test_a_model_that_would_lose_data_is_refused(db, name):
    class Login(pydantic.BaseModel):
        id: int
        password: pydantic.SecretStr

    class OneWay(pydantic.BaseModel):
        id: int = pydantic.Field(serialization_alias="ID")

    with pytest.raises(InvalidRequest, match="asterisks"):
        db.create_table(name, hash="id:int", model=Login).put(Login(id=1, password="x"))
    with pytest.raises(InvalidRequest, match="not read back"):
        db.table(name, model=OneWay)
    with pytest.raises(InvalidRequest, match="is no model"):
        db.table(name, model=dict)


PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

import shardkv
from shardkv import F, OutcomeUnknown, Row, Table, aio

@dataclass
class Product:
    sku: str
    stock: int

def blocking(db: shardkv.Database) -> None:
    products = db.table("products", model=Product)
    assert_type(products, Table[Product])
    assert_type(products.get("a", timeout=1), Product | None)
    assert_type(products.put(Product("a", 1), where=F("stock") == 0), int)
    assert_type(products.put(Product("a", 1), return_old=True), Product | None)
    assert_type(products.update("a", add={F("n")[0]: 1}, where=[("stock", ">", 1)]), Product)
    assert_type(next(products.scan(where=(F("a") > 1) | ~F("b").exists())), Product)
    assert_type(products.query_page("by_stock").rows, list[Product])
    plain: Table = db.table("products")
    assert_type(plain.get("a"), Row | None)
    plain.put({"sku": "a"}, if_absent=True)
    products.put("a")  # wrong
    products.update("a", sett={})  # wrong
    products.update("a").price  # wrong
    with products.atomic() as batch:
        batch.put(5)  # wrong
    try:
        assert_type(db.transact(lambda tx: tx.get(products, "a")), Product | None)
    except OutcomeUnknown as error:
        assert_type(db.settle(error.request_id), int | None)

async def awaited(db: aio.Database) -> None:
    products = await db.table("products", model=Product)
    assert_type(await products.get_many(["a"]), list[Product | None])
    assert_type(await products.delete("a", return_old=True), Product | None)
    async for product in products.scan():
        assert_type(product, Product)

    async def read(tx: aio.Transaction) -> Product | None:
        tx.get(products, "a")  # wrong
        return await tx.get(products, "a")

    def write(tx: aio.Transaction) -> int:
        tx.put(products, 5)  # wrong
        return 1

    assert_type(await db.transact(read), Product | None)
    assert_type(await db.transact(write), int)
"""


def test_mypy_knows_the_type_of_a_row(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report, _, _ = api.run([str(program)])
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r":(\d+): error", report))) == wrong, report
