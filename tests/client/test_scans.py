import re

import pytest

from shardkv import Explanation, InvalidRequest


def ids(rows):
    return [row["id"] for row in rows]


@pytest.fixture
def filled(make_table):
    def make(keys, **options):
        table = make_table(**options)
        table.put_many({"id": key} for key in keys)
        return table

    return make


def test_numbers_come_in_numeric_order(filled):
    assert ids(filled([10, -2, 2, 0, -10], range="id:int").scan(lt=5)) == [-10, -2, 0, 2]
    assert ids(filled([-0.6, -0.7], range="id:float").scan()) == [-0.7, -0.6]


def test_bounds_on_a_descending_column_go_by_value(filled):
    table = filled([1, 2, 3], range="id:int:desc")
    assert ids(table.scan(gt=1)) == [3, 2]
    assert ids(table.scan(gt=1, reverse=True)) == [2, 3]


def test_a_cursor_outlives_the_rows_before_it(filled):
    table = filled(range(1, 7), range="id:int")
    page = table.scan_page(limit=2)
    assert re.fullmatch(r"\w[\w-]*", page.cursor)
    table.delete(1)
    table.delete(2)
    assert ids(table.scan(cursor=page.cursor)) == [3, 4, 5, 6]


def test_a_cursor_is_left_only_if_a_row_is(filled):
    table = filled(range(4), range="id:int", split_at=[2, 10])
    for limit, rest in [(0, [0, 1, 2, 3]), (2, [2, 3]), (4, None), (5, None)]:
        scan = table.scan(limit=limit)
        assert ids(scan) == [0, 1, 2, 3][:limit]
        assert (scan.cursor and ids(table.scan(cursor=scan.cursor))) == rest


@pytest.mark.parametrize("limit", [None, 3, 4])
def test_a_cursor_follows_each_row_as_it_is_taken(filled, limit):
    table = filled(range(6), range="id:int", split_at=[3, 4])
    scan = table.scan(limit=limit)
    rests = [ids(table.scan(cursor=scan.cursor)) for _ in scan]
    assert rests == [list(range(taken + 1, 6)) for taken in range(limit or 6)]


def test_a_cursor_is_bound_to_its_scan_and_keeps_to_the_bounds(filled):
    table, other = filled(range(9), range="id:int"), filled([], range="id:int")
    cursor = table.scan_page(limit=2).cursor
    assert ids(table.scan(cursor=cursor, gte=5, lt=7)) == [5, 6]
    damaged = cursor[:-3] + ("B" if cursor[-3] == "A" else "A") + cursor[-2:]
    for scanned, options in [
        (other, {"cursor": cursor}),
        (table, {"cursor": cursor, "reverse": True}),
        (table, {"cursor": cursor, "prefix": 3}),
        *((table, {"cursor": bad}) for bad in (damaged, cursor[:-1], "", "größe", 5)),
    ]:
        with pytest.raises(InvalidRequest, match="cursor"):
            scanned.scan(**options)


def test_long_scans_filter_project_and_count(db, make_table):
    table = make_table(range="id:int", split_at=[10, 4500])
    table.put_many({"id": n, "rare": n % 1000, "text": "x"} for n in range(5000))
    assert ids(table.scan()) == list(range(5000))
    assert ids(table.scan(reverse=True, limit=2500)) == list(range(4999, 2499, -1))
    page = table.scan_page(where=[("rare", "=", 7)], fields=["id", "absent"], limit=4)
    assert page.rows == [{"id": 7}, {"id": 1007}, {"id": 2007}, {"id": 3007}]
    assert len(table.scan_page().rows) == 100
    assert table.count(where=[("rare", "<", 10), ("id", ">=", 5)]) == 45
    assert table.count(limit=3000) == 3000
    assert db.verify(table.name).ok  # So every copy has the rows.
    assert table.count(stale=True) == table.count() == 5000


def test_explain_counts_partitions_and_nodes(make_table):
    table = make_table(hash="user:str", sort="n:int", partitions=6)
    assert table.explain() == Explanation(partitions=6, nodes=3)
    assert table.explain(prefix="ada") == Explanation(partitions=1, nodes=1)
    assert table.explain(prefix="ada", gt=2, lt=1) == Explanation(partitions=0, nodes=0)


def test_bad_options_are_refused_before_any_row_is_read(users):
    for options, message in [
        ({"prefix": (1, 2)}, "2 values were given"),
        ({"prefix": 1, "gt": 0}, "no column is left"),
        ({"gt": "1"}, "takes int"),
        ({"starts_with": "1"}, "str or bytes column"),
        ({"where": [("a", "~", 1)]}, "unknown operator"),
        ({"where": ("a", "=", 1)}, "a filter must be"),
        ({"fields": []}, "one or more names"),
        ({"fields": ["a"] * 1001}, "too many fields; the limit is 1,000"),
        ({"where": [("a", "=", 1)] * 101}, "too many conditions; the limit is 100"),
        ({"limit": -1}, "a limit must be"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            users.scan(**options)
    with pytest.raises(TypeError, match="no option 'limits'"):
        users.scan(limits=1)


def test_segments_share_out_a_scan_which_can_go_on_after_a_row(filled):
    table = filled(range(100), hash="id:int")
    whole = ids(table.scan())
    parts = [ids(table.scan(segment=(n, 3))) for n in range(3)]
    assert [id for part in parts for id in part] == whole
    assert min(map(len, parts)) > 15
    assert ids(table.scan(after={"id": whole[9]})) == whole[10:]
    assert ids(table.scan(after={"id": whole[9]}, reverse=True)) == whole[8::-1]
    for options in {"segment": (3, 3)}, {"segment": 1}, {"after": 7}, {"after": {"other": 7}}:
        with pytest.raises(InvalidRequest):
            table.scan(**options)
