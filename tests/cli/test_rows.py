import json
from datetime import UTC, datetime
from subprocess import PIPE

import pytest


def test_put_get_update_delete(kv):
    first = kv.json("put T ada name=Ada zip=007 born:=1815")["version"]
    row = {"id": "ada", "name": "Ada", "zip": "007", "born": 1815}
    assert kv.rows("get T ada --with-version") == [{"row": row, "version": first}]

    updated = kv.json("update T ada --set city=London --add born=-1 --remove zip")
    assert updated["row"] == {"id": "ada", "name": "Ada", "born": 1814, "city": "London"}
    assert updated["version"] > first

    kv.error("put T ada x --if-absent", exits=4)
    kv.error(f"delete T ada --if-version {first}", exits=4)
    kv.run(f"delete T ada --if-version {updated['version']}")
    kv.run("delete T ada")
    kv.error("get T ada", exits=3)
    kv.error("update T ada --add n=1", exits=3)
    assert kv.json("update T ada --add n=1 --upsert")["row"] == {"id": "ada", "n": 1}


def test_every_route_and_entry_point_answers(kv, cluster):
    kv.run("put T greeting hello")
    kv.run("verify T")  # So every copy has the row, for the stale read.
    node = cluster.address_of("node2")
    for command in (
        "get T greeting --route router",
        "get T greeting --stale",
        f"get T greeting --route any --cluster {node}",
        f"--cluster {node} --json get T greeting",
    ):
        assert kv.rows(command) == [{"id": "greeting", "value": "hello"}]


def test_keys_of_every_type_print_plainly(sh, db):
    sh.run("table create T --range i:int,f:float,b:bytes,t:timestamp,u:uuid,s:str")
    uuid = "0e8c1d6a-5f0b-4c53-9d55-3c1f1b0a7e42"
    key = f"-5 -inf 00ff 2024-05-31T11:00+02:00 {uuid} -- -s"
    sh.run(f"put T {key}")
    (row,) = sh.rows(f"get T {key}")
    assert list(row.values()) == [-5, "-inf", "00ff", "2024-05-31T09:00:00Z", uuid, "-s"]
    sh.run(f"put T '{json.dumps(row | {'n': 1})}'")
    (stored,) = db.table(sh.table).scan()
    assert (stored["t"], stored["n"]) == (datetime(2024, 5, 31, 9, tzinfo=UTC), 1)


def test_a_file_comes_back_byte_for_byte(kv, tmp_path):
    (tmp_path / "photo").write_bytes(bytes(range(256)))
    kv.run(f"put T k --file photo={tmp_path}/photo")
    assert kv.run("get T k --field photo").stdout_bytes == bytes(range(256))
    kv.error("get T k --field other", exits=3)


def test_bad_input_writes_nothing(sh, tmp_path):
    sh.run("table create T --range n:int,s:str")
    (tmp_path / "big").write_bytes(bytes(2 << 20))
    for command, message in {
        "put T x s": "key column 'n'",
        "put T 1": "1 value was given",
        "get T 1 s extra": "3 values were given",
        "put T 1 s n=2": "two different values",
        f"put T 1 {'s' * 500}": "key limit",
        f"put T 1 s v:={'9' * 39}": "38 digits",
        f"put T 1 s v:={'[' * 40}{']' * 40}": "nesting limit",
        "put T 1 s v=\udcff": "cannot be stored",
        f"put T 1 s --file v={tmp_path}/big": "row limit",
        f"put T 1 s --file v={tmp_path}/absent": "No such file",
        "scan T 1 s --gt 1": "no column to bound",
        "scan T --cursor junk": "cursor",
    }.items():
        assert message in sh.error(command)
    assert f"did you mean {sh.table!r}" in sh.error(f"put {sh.table}x 1 s", exits=3)
    assert sh.json("scan T --count") == 0


def test_keys_are_found_under_another_hash_seed(sh):
    sh.run("table create T --hash id:str --partitions 8")
    for key in ("123", "größe"):
        with sh.spawn(f"put T {key} v", {"PYTHONHASHSEED": "1"}, stdout=PIPE) as put:
            assert put.wait() == 0
        with sh.spawn(f"get T {key}", {"PYTHONHASHSEED": "2"}, stdout=PIPE) as get:
            assert json.load(get.stdout) == {"id": key, "value": "v"}


def test_get_loads_only_what_it_needs(kv):
    with kv.spawn("get T k", {"PYTHONPROFILEIMPORTTIME": "1"}, stderr=PIPE, text=True) as get:
        modules = {line.rpartition("|")[2].strip() for line in get.stderr}
    assert "shardkv_net.wire" in modules
    assert not modules & {"grpc", "lmdb", "kazoo", "rich", "psutil", "sqlite3", "shardkv_server"}


@pytest.mark.parametrize("command", ["get T k", "scan T", "export T --format csv"])
def test_a_terminal_shows_text_and_never_obeys_it(kv, db, command):
    db.table(kv.table).put({"id": "k", "\x1b[1m": "[red]a\x1b[2J\nb"})
    screen = kv.on_terminal(command)
    assert r"[red]a\x1b[2J\nb" in screen
    assert "\x1b" not in screen
    assert "{" not in screen
