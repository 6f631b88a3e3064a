"""--where and the changes of `update`, on a cluster."""

from datetime import UTC, datetime
from decimal import Decimal
from subprocess import PIPE

import pytest


@pytest.fixture
def people(sh, db):
    sh.run("table create T --range team:str,n:int --split-at b")
    table = db.table(sh.table)
    table.put_many(
        [
            {"team": "a", "n": 1, "status": "active", "age": 18, "attrs": {"colour": "red"}},
            {"team": "a", "n": 2, "status": "closed", "age": 40, "attrs": {"colour": "blue"}},
            {"team": "b", "n": 3, "status": "active", "age": "unknown", "vip": True},
        ]
    )
    return table


def test_every_command_that_reads_checks_its_filter_within_its_range(sh, people, tmp_path):
    people.create_index("by_status", on="status:str", scope="local")
    for command in ("scan T a", "scan T a --count", "query T by_status closed"):
        assert "write a number" in sh.error(f"{command} --where 'age<abc'")
    assert "write a number" in sh.error(f"export T {tmp_path}/rows.csv --where 'n!=abc'")
    assert not list(tmp_path.iterdir())
    assert sh.json("scan T --where age=unknown --count") == 1
    found = sh.rows("scan T --where 'age>18 and age<65' --fields attrs.colour")
    assert found == [{"attrs": {"colour": "blue"}}]


def test_a_later_page_is_checked_against_the_whole_range(sh, people):
    people.put({"team": "b", "n": 4, "age": "unknown"})
    cursor = sh.run("scan T --where age!=x --limit 2 --reverse").stderr.split()[-1]
    assert len(sh.rows(f"scan T --where age!=x --reverse --cursor {cursor}")) == 2


def test_delete_range_deletes_only_what_was_meant(sh, people):
    for where in ("stauts!=active", "not vip=true", "age!=abc", "status!= active", "status!='a"):
        sh.error(f'delete-range T a --where "{where}" --yes')
    assert "did you mean 'status'" in sh.error("delete-range T --where stauts!=active")
    assert people.count() == 3
    for where in ("status!='active'", "team=a and attrs.colour!=blue"):
        for deleted in (1, 0):
            assert sh.json(f'delete-range T --where "{where}" --yes') == {"deleted": deleted}
    assert [row["n"] for row in people.scan()] == [3]


def test_a_write_that_fails_its_condition_shows_the_row(sh, people):
    before = people.get(("a", 1))
    for write in ("put T a 1 x=1", "update T a 1 --set x=1", "delete T a 1"):
        assert '"age": 18' in sh.error(f"{write} --where 'age>18'", exits=4)
        shown = sh.json(f"{write} --where 'age>18'", exits=4)
        assert shown == {"row": before, "version": before.version}
        assert "write a number" in sh.error(f"{write} --where age!=abc")
    assert sh.json("delete T a 9 --where age=1", exits=4) == {"row": None}
    assert people.get(("a", 1)).version == before.version

    assert sh.json("update T a 1 --add age=1 --where age=18 --where vip!=true")["row"]["age"] == 19
    assert sh.json("put T a 1 x=1 --where age=19 --return-old") == {"old": before | {"age": 19}}
    assert sh.json("delete T a 1 --where x=1 --return-old")["old"]["x"] == "1"
    assert sh.json("delete T a 1 --return-old") == {"old": None}


def test_updates_of_paths_lists_and_sets(kv, db):
    kv.run("""put T k 'attrs:={"size": "M"}' 'ns:={"$set": [5, 6]}' since=then""")
    kv.run(
        "update T k --set attrs.colour=red --set '{\"attrs.x\": 1}' --remove attrs.size "
        "--append photos=a --append 'photos:=[\"b\", 3]' --default since=now --default n:=0 "
        '--add \'tags:=["sale", "new"]\''
    )
    assert "ns:=5" in kv.error("update T k --discard ns=5")
    kv.run("update T k --discard tags=new --discard ns:=5 --set photos[0]=c")
    assert db.table(kv.table).get("k") == {
        "id": "k",
        "attrs": {"colour": "red"},
        "attrs.x": 1,
        "ns": {6},
        "since": "then",
        "n": 0,
        "photos": ["c", "b", 3],
        "tags": {"sale"},
    }
    assert kv.run("get T k --field attrs.colour").stdout == "red\n"
    kv.error("get T k --field photos[3]", exits=3)
    assert "twice" in kv.error("update T k --set a=1 --set a=2")
    assert "to a set" in kv.error("update T k --add tags=x")
    assert "a set holds" in kv.error("update T k --add 'ns:=[1, true]'")


def test_an_amount_takes_the_type_of_its_field(kv, db):
    table = db.table(kv.table)
    table.create_index("by_cost", on="cost:decimal", scope="local")
    kv.run("""update T k --upsert --add 'price:={"$decimal": "0.20"}' --add f=0.2 --add n=2""")
    kv.run("update T k --add price=0.10 --add f=0.10 --add n=-1 --add cost=0.10")
    assert repr(dict(sorted(table.get("k").items()))) == repr(
        {"cost": Decimal("0.10"), "f": 0.2 + 0.1, "id": "k", "n": 1, "price": Decimal("0.30")}
    )


def test_a_write_can_give_a_time_to_expire_or_keep_it(kv, db):
    kv.run("put T k a=1 --ttl 2099-01-01T10:00+01:00")
    kv.run("put T k a=2 --ttl keep")
    assert "has passed" in kv.error("update T k --ttl 2020-01-01")
    assert db.table(kv.table).get("k").expires_at == datetime(2099, 1, 1, 9, tzinfo=UTC)


def test_a_plain_filter_does_not_load_the_parser(kv):
    profile = {"PYTHONPROFILEIMPORTTIME": "1"}
    with kv.spawn("scan T --where 'n > 5'", profile, stderr=PIPE, text=True) as scan:
        modules = {line.rpartition("|")[2].strip() for line in scan.stderr}
    assert "shardkv_cli.filters.parsing" in modules
    assert "lark" not in modules


def test_text_is_read_as_the_type_of_an_index_on_a_path_or_on_elements(kv, db):
    table = db.table(kv.table)
    for name, on in {"a": "ns[]:int", "b": "attrs.kg:float", "c": "items[].n:int"}.items():
        table.create_index(name, on=on, scope="local")
    kv.run("""put T k '{"ns": [0], "attrs": {}, "items": [{}]}'""")
    kv.run("update T k --append ns=7 --set attrs.kg=1.5 --set items[0].n=3")
    kv.run("update T k --set ns[0]=6")
    assert table.get("k") == {"id": "k", "ns": [6, 7], "attrs": {"kg": 1.5}, "items": [{"n": 3}]}
    assert "not a whole number" in kv.error("update T k --append ns=x")
