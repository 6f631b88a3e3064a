"""The text of --where, against rows in memory. `test_where.py` runs it on a cluster."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shardkv_cli.filters.checks import holds
from shardkv_cli.filters.parsing import parse_filter
from shardkv_cli.values import dump_json
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.tree import And

ROWS = [
    {
        "status": "active",
        "age": 18,
        "title": "War and Peace",
        "tags": {"sale", "new"},
        "sizes": [5, 7],
        "attrs": {"colour": "red", "a.b": 1},
        "at": datetime(2024, 1, 1, 9, tzinfo=UTC),
        "price": Decimal("19.90"),
        "cost": 25,
        "ok": True,
        "full name": "a=b",
        "mixed": "abc",
        "state": "OR",
    },
    {
        "status": "closed",
        "age": 40,
        "title": "Alien (1979)",
        "tags": {"old"},
        "attrs": {"colour": "blue"},
        "at": datetime(2024, 1, 1, 11, tzinfo=UTC),
        "price": 19.9,
        "cost": 10,
        "ok": False,
        "name": "O'Brien",
        "url": "http://x?a=b&c=d",
        "mixed": 5,
        "note": "",
    },
    {
        "status": "new",
        "age": 70,
        "title": "To be or not to be",
        "attrs.colour": "green",
        "name": None,
        "price (usd)": 3,
        "time in air": 9,
        "size": "M",
        "id": UUID(int=1),
        "raw": b"\x00\xff",
        "plan": "None",
    },
]


def matches(*texts, rows=ROWS, deletes=False):
    where = parse_filter(texts)
    where.check(lambda where, limit: (row for row in rows if holds(where, row)), deletes=deletes)
    return "".join(str(n) for n, row in enumerate(rows) if holds(And(where.conditions), row))


FOUND = {
    "0": [
        *("status=active", "status == active", "status='active'", 'status = "active"', "age<=18"),
        *("title=War and Peace", "title='War and Peace' and age<20", "full name = a=b", "ok=True"),
        *("tags contains sale", "sizes contains 5", "sizes[-1]=7", "attrs.colour=red", "mixed=abc"),
        *("attrs['a.b']=1", "field('attrs').colour=red", "size(tags)>1", "price<field(cost)"),
        *("state=OR", "state=OR and age=18", "state in (WA, OR)", "title starts_with War"),
        *("at<2024-01-01 10:00 and ok=true", "price is decimal", "title contains 'r and P'"),
    ],
    "1": [
        *("age>18 and age<65", "age>18 AND age<65", "(age>18)and(age<65)", "age between 19 and 40"),
        *("name=O'Brien", r"name='O\'Brien'", "name='O''Brien'", "name=O'Brien and age=40"),
        *("url=http://x?a=b&c=d", "title=Alien (1979)", "(title=Alien (1979) or age=1)", "note="),
        *("note=''", "at>'2024-01-01 10:00'", "name is not null", "name!=null", "mixed is number"),
        "status=closed or status=new and age=1",
    ],
    "2": [
        *("title=To be or not to be", "attrs.colour=green", "field('attrs.colour') exists"),
        *("price (usd)>2", "time in air>5", "size=M", "size in (S, M)", "raw=00ff", "plan=None"),
        *(f"id='{UUID(int=1)}'", "tags not exists", "not (age<20 or age<50)", "age> 50"),
    ],
    "01": ["price=19.90", "status in (active, 'closed')", "not not tags exists", "age<4.05e1"],
    "02": ["name=null", "name is null", "age not between 19 and 40", "name in (null, x)"],
    "12": [
        *("status!='active'", "status<>active", "NOT status=active", "status not in (active)"),
        *("full name != a=b", "tags not contains sale", "name exists", "title!=War and Peace"),
    ],
    "": ["title=Crime and Punishment", "name=Smith, John", "url=http://y?a=b&c=d", "absent=1"],
}


@pytest.mark.parametrize(("text", "found"), [(t, rows) for rows in FOUND for t in FOUND[rows]])
def test_a_filter_finds_its_rows(text, found):
    assert matches(text, deletes=True) == found


MISTAKES = {
    "join whole comparisons": [
        *("age>18 && age<65", "status!=a || status!=b", "age>18 and", "status!=active or"),
        *("status=a,age=2", "status!=a age=2", "status!=a&age=2", "status!=a; age=2"),
        *("status!=active and ok", "status=active and not ok", "status= and age=1", "title>A<B"),
        *("status!=a and age=", "age>18 and <65", "title=War and Peace and age>1"),
        "status!=a and title like b",
    ],
    "in (a, b)": [
        *("status=a or b", "status!=active and closed", "status=active,closed", "status!=[new]"),
        *("status!=('new', 'x')", "status!=active|new", "status not in (active new)"),
        *("status!=active)", "status!=active'", "status!=active;", "status=not active"),
        *("status in active", "status not in (active;closed)"),
    ],
    "close each quote": ["status!='active", "status='a' or 'b'", "status!='a' 'b'", 'status="a'],
    "plain ' or": ["status!=\u2018active\u2019", "status!=\u201cactive\u201d", r"status!=\"a\""],
    "no other spaces": ["status!= active", "status!=active "],
    "name=null": ["name=NULL", "name!=None"],
    "no wildcards": ["status=act*", "status!=act%"],
    "the operators are": ["status!==active", "status=~act"],
    "found no field": [
        *("18<age", "'status'!=active", "len(tags)!=1", "age+1>5", "(status!=active"),
        *("where status!=active", "tags[]!=sale", "`status`!=active", "and status!=a", "age:=5"),
    ],
    "found no": ["18<age<65", "status<null"],
    "write a number": ["age<abc", "age!=abc", "age in (18, abc)", "age=True", "age>", "age!=nan"],
    "leave out the quotes": ["age='18'", "ok!='true'", "sizes not contains '5'"],
    "tags contains a": ["tags!=sale", "tags=[]"],
    "attrs.name": ["attrs!=red", "attrs contains colour"],
    "no comment": ["status!=active -- keep", "status!=active # keep", "status!=active limit 1"],
    "write field(title)": ["status!=title", "status<title"],
    "field(cost)": ["price>cost"],
    "field(name)": ["status!=`title`", "status!=$STATUS"],
    "ISO 8601": ["at>yesterday", "at!='01/02/2024'"],
    "true or false": ["ok!=1"],
    "whole number": ["size(tags)>x", "size(tags) contains 1", "size(tags) exists"],
    "has no size": ["size(age)!=1"],
    "cannot start with": ["age starts_with 1"],
    "is not a filter": [
        "",
        "!ok=true",
        "age",
        "age=>5",
        "=5",
        "age is big",
        "status in ()",
        "age \u2265 5",
    ],
    "unknown escape": [r"title='C:\dir'"],
    "nesting limit": ["not " * 5000 + "age=1", "(age=1 and " * 50 + "age=1" + ")" * 50],
    "too many": [" or ".join(["age=1"] * 101)],
}


@pytest.mark.parametrize(
    ("text", "advice"),
    [(text, advice) for advice in MISTAKES for text in MISTAKES[advice]],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_refused_with_advice(text, advice):
    with pytest.raises(InvalidRequest) as refusal:
        matches(text)
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        *("stauts!=active", "not stauts=active", "stauts not in (a)", "stauts not exists"),
        *("stauts=null", "age>1 and stauts!=a", "status!=field(stauts)", "size(stauts)!=0"),
    ],
)
def test_a_field_that_no_row_has_may_be_scanned_for_but_deletes_nothing(text):
    assert matches(text) == "012"
    with pytest.raises(InvalidRequest, match="did you mean 'status'"):
        matches(text, deletes=True)


@pytest.mark.parametrize("value", ["today", "now()", "3/1/2024", "2024-3-1", "{cutoff}", "9"])
def test_dates_and_numbers_in_text_are_not_deleted_by_the_order_of_letters(value):
    rows = [{"day": "2024-03-05"}]
    assert matches(f"day<{value}", rows=rows) == "0"
    with pytest.raises(InvalidRequest, match="letter by letter"):
        matches(f"day<{value}", rows=rows, deletes=True)
    for meant in f"day<'{value}'", "day<2024-04-01":
        assert matches(meant, rows=rows, deletes=True) == "0"


def test_a_misspelt_path_is_told_the_nearest():
    [check] = parse_filter(["attrs.color!=red"]).deletion_checks
    assert "did you mean 'attrs.colour'" in check.explain({"attrs": {"colour": "red"}})


@pytest.mark.parametrize(
    ("text", "stored", "is_equal"),
    [
        ("9007199254740993", 2.0**53, False),
        ("9007199254740993.0", 2.0**53, False),
        ("9007199254740993.0", 2**53 + 1, True),
        ("9007199254740992", 2.0**53, True),
        ("18446744073709551616", 2.0**64, True),
        ("0.10000000000000001", 0.1, True),
        ("0.10000000000000001", Decimal("0.1"), False),
        ("0.10000000000000001", Decimal("0.10000000000000001"), True),
        ("0.10000000000000000001", 0.1, False),
        ("-inf", float("-inf"), True),
        ("007", "007", True),
        ("007", "7", False),
    ],
)
def test_no_number_is_rounded(text, stored, is_equal):
    assert matches(f"v={text}", rows=[{"v": stored}]) == "0" * is_equal


@pytest.mark.parametrize("text", ["status!=", "status != ", "status>", "status>="])
def test_a_value_that_was_left_out_deletes_nothing(text):
    assert matches(text) == matches(f"{text}''", deletes=True) == "012"
    with pytest.raises(InvalidRequest, match="is missing"):
        matches(text, deletes=True)
    assert matches("note!=", deletes=True) == "02"


@given(st.floats(allow_nan=False))
def test_a_float_is_found_by_its_prints(number):
    assert matches(f"v={number:.17g}", rows=[{"v": number}]) == "0"


@given(st.text(), st.text())
def test_quotes_hold_any_name_and_text(name, text):
    rows = [{name: text}, {name: text + "x"}]
    assert matches(f"field({dump_json(name)})={dump_json(text)}", rows=rows) == "0"


PIECES = "age|tags|=|!=|<| |and|or|not|in|is|(|)|'|\"|,|[|]|.|\\|1|null|size(|field(|contains"


@given(st.lists(st.sampled_from(PIECES.split("|")), max_size=10).map("".join))
@example("age=\udcff")
@example("age=1e" + "9" * 30)
def test_any_text_is_a_filter_or_gets_an_error(text):
    try:
        assert set(matches(text, deletes=True)) <= set("012")
    except InvalidRequest as error:
        assert str(error)
