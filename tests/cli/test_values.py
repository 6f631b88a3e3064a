from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st
from shardkv_proto.filters import Text

from shardkv_cli.fields import parse_additions, parse_fields, parse_filter
from shardkv_cli.terminal import printable
from shardkv_cli.units import Size, format_size
from shardkv_cli.values import dump_json, load_json, tagged
from shardkv_proto.errors import InvalidRequest

names = st.sampled_from(["$bytes", "$$bytes", "$float", "$uuid", "$timestamp", "$other", "a"])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats()
    | st.text()
    | st.binary()
    | st.uuids()
    | st.datetimes(timezones=st.just(UTC)).map(lambda moment: moment.replace(fold=0)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=2),
)


@given(values)
def test_every_value_survives_json(value):
    assert repr(load_json(dump_json(tagged(value)))) == repr(value)


def test_output_holds_nothing_that_a_terminal_obeys():
    text = "\x1b[2J\x9b\x7f\u202e\n größe"
    assert dump_json(text) == r'"\u001b[2J\u009b\u007f\u202e\n größe"'
    assert printable(text) == r"\x1b[2J\x9b\x7f\u202e\n größe"


@pytest.mark.parametrize(
    "text",
    ['{"a": 1, "a": 2}', "1e999", '{"$bytes": "xyz"}', '{"$uuid": 5}', "[" * 9999, "9" * 9999, "{"],
    ids=lambda text: text[:20],
)
def test_json_that_would_be_misread_is_refused(text):
    with pytest.raises(InvalidRequest):
        load_json(text)


@pytest.mark.parametrize(
    ("words", "fields"),
    [
        (["hello"], {"value": "hello"}),
        (["[1]"], {"value": "[1]"}),
        (["n=007", "m:=7", "url=a=b:=c", "e="], {"n": "007", "m": 7, "url": "a=b:=c", "e": ""}),
        (['{"a": "x=y"}', "b=2"], {"a": "x=y", "b": "2"}),
    ],
)
def test_fields(words, fields):
    assert parse_fields(words) == fields


@pytest.mark.parametrize("words", [["a", "b"], ["=x"], ["a=1", "a=2"], ["a:=x"], ['{"a": 1']])
def test_bad_fields(words):
    with pytest.raises(InvalidRequest):
        parse_fields(words)


def test_additions_keep_their_type():
    assert repr(parse_additions(["a=-1", "b=2.0"])) == "{'a': -1, 'b': 2.0}"
    with pytest.raises(InvalidRequest):
        parse_additions(["a=nan"])


def test_filters():
    assert parse_filter("price<=50") == ("price", "<=", Text("50"))
    assert parse_filter("full name != a=b") == ("full name", "!=", Text("a=b"))
    assert parse_filter("a= b") == ("a", "=", Text(" b"))
    for typo in ("price", "price=>5", "price<>5", "=5"):
        with pytest.raises(InvalidRequest):
            parse_filter(typo)


def test_sizes():
    sizes = [Size().convert(text, None, None) for text in ("512", "64MB", "1.5 kib")]
    assert sizes == [512, 64_000_000, 1536]
    assert list(map(format_size, sizes)) == ["512 B", "64.0 MB", "1.5 KB"]
