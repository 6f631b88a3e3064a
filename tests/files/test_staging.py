"""Bad rows and repeated keys."""

import io

import pytest

from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.errors import InvalidRequest


def test_two_rows_with_one_key_are_refused_unless_the_last_is_to_win(read):
    content = "id,v\n1,a\n2,b\n\n01,c\n"
    message = r"line 5: the key \(1\) is on line 2 too.*--on-duplicate last"
    for staging in ({}, {"set_aside": io.StringIO()}):
        with pytest.raises(InvalidRequest, match=message):
            read(content, staging=staging)
    assert read(content, staging={"keep_last": True}) == [{"id": 2, "v": "b"}, {"id": 1, "v": "c"}]
    assert read.staged.replaced == 1


def test_bad_rows_are_set_aside_in_a_form_that_can_be_mended_and_imported(read):
    aside = io.StringIO(newline="")
    content = 'Title\nid;v\n;kg\n1;5\nx;"a;\nb"\n2;6;7\n'
    with pytest.raises(InvalidRequest, match=r"line 3: .*--skip-bad FILE"):
        read(content)
    assert read("id;v\n;kg\n1;5\n2;x;7\n", staging={"set_aside": io.StringIO()}) == [
        {"id": 1, "v": 5}
    ]
    assert len(read(content, staging={"set_aside": aside})) == 1
    assert aside.getvalue() == 'id;v\r\n;kg\r\nx;"a;\nb"\r\n2;6;7\r\n'
    assert [reason[:6] for reason in read.staged.reasons] == ["line 3", "line 5", "line 7"]


def test_a_line_that_is_not_json_spoils_no_other(read):
    aside = io.StringIO()
    assert read('{"id": 1\n{"id": 2}\n', staging={"set_aside": aside}) == [{"id": 2}]
    assert aside.getvalue() == '{"id": 1\n'


def test_what_the_nodes_would_refuse_is_found_first(read):
    index = Index(name="by_v", columns=parse_index_columns("v:float"), scope="local")
    with pytest.raises(InvalidRequest, match="line 3: index 'by_v' refuses"):
        read("id,v\n1,1\n2,nan\n", indexed={"v": "float"}, staging={"checks": [index.values_of]})
    with pytest.raises(InvalidRequest, match=r"line 2: .*the row limit"):
        read(f"id,v\n1,{'x' * (1 << 20)}\n")
    with pytest.raises(InvalidRequest, match=r"line 2: .*the key limit"):
        read(f"id\n{'x' * 500}\n", key="id:str")
