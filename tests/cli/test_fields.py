import pytest

from shardkv_cli.fields import parse_fields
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


@pytest.mark.parametrize(
    "word", ["aGVsbG8=", "YQ==", "MZXW6===", "a+b/cd8=", "http://x?a=b", "/search?q=1"]
)
def test_base64_and_urls_never_name_a_field(word):
    for words in ([word], ["a=1", word]):
        with pytest.raises(InvalidRequest, match="put value= before it"):
            parse_fields(words)
    assert parse_fields([f"value={word}"]) == {"value": word}


@pytest.mark.parametrize("word", ["1+1=2", "x = y", "<a href=x>", '["a=b"]', "bio="])
def test_a_word_alone_that_may_be_a_value_is_refused(word):
    with pytest.raises(InvalidRequest, match="may be a value"):
        parse_fields([word])


def test_empty_text_needs_no_quotes_where_it_is_clear():
    assert parse_fields(["name="]) == {"name": ""}
    assert parse_fields(["bio=", "zipCode=", "ok?=1"]) == {"bio": "", "zipCode": "", "ok?": "1"}
