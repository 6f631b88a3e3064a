import pytest

from shardkv_cli.fields import parse_additions, parse_fields
from shardkv_proto.errors import InvalidRequest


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
