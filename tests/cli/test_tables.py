import json


def test_create_show_list_drop(sh):
    sh.run("table create T --hash user:str --sort at:timestamp:desc --split-size 2MB")
    sh.error("table create T --hash id:str", exits=4)
    shown = sh.json("table show T")
    assert (shown["method"], shown["sort"]) == ("compound", ["at:timestamp:desc"])
    assert (shown["split_size"], shown["replicas"], shown["rows"]) == (2_000_000, 3, 0)
    assert "--hash user:str --sort at:timestamp:desc" in sh.run("table show T").stdout
    assert sh.table in sh.run("table list").stdout

    assert "--yes" in sh.error("table drop T")
    assert "cancelled" in sh.on_terminal("table drop T", typed=b"n\n")
    assert "dropped" in sh.on_terminal("table drop T", typed=b"y\n")
    assert sh.table not in [table["name"] for table in sh.json("table list")]
    sh.error("table drop T --yes", exits=3)


def test_a_protected_table_is_not_dropped(sh):
    sh.run("table create T --hash id:str")
    sh.run("table alter T --protect")
    try:
        assert "--no-protect" in sh.error("table drop T --yes", exits=4)
        assert sh.json("table show T")["protected"]
    finally:
        sh.run("table alter T --no-protect")
    sh.run("table drop T --yes")


def test_if_absent_says_what_differs(sh):
    create = "table create T --hash id:str --if-absent"
    for _ in range(2):
        sh.run(f"{create} --ttl 2h --partitions 2")
    assert "time to live is 2h, not 1h" in sh.error(f"{create} --ttl 1h", exits=4)
    sh.run("index create T i --on v:int --global")
    index = "index create T i --on v:int --global --if-absent"
    assert "another definition" in sh.error(f"{index} --async", exits=4)


def test_copies_are_limited_by_the_nodes_and_two_earn_a_warning(sh):
    assert "4 copies on 3 nodes" in sh.error("table create T --hash id:str --replicas 4")
    assert "warning: " in sh.run("table create T --hash id:str --replicas 2 --partitions 1").stderr


def test_partitions_and_locate_show_keys(sh):
    sh.run("table create T --range s:str,at:timestamp:desc --split-at g --split-at m,2024-06-01")
    sh.run("put T h 2024-01-01")
    partitions = sh.json("partitions T")
    edges = [None, ["g"], ["m", "2024-06-01T00:00:00Z"], None]
    assert [p["start"] for p in partitions] == edges[:-1]
    assert [p["end"] for p in partitions] == edges[1:]
    assert [p["rows"] for p in partitions] == [0, 1, 0]
    located = sh.json("locate T h 2024-01-01")
    assert located["id"] == partitions[1]["id"]
    assert located["primary"] in located["in_sync"]
    assert sorted(located["replicas"]) == ["node1", "node2", "node3"]
    assert "m, 2024-06-01T00:00:00Z" in sh.run("partitions T").stdout


def test_hash_partitions_show_hashes(sh):
    sh.run("table create T --hash id:int --partitions 2")
    assert [p["end"] for p in sh.json("partitions T")] == ["8000000000000000", None]


def test_status_and_verify(kv):
    kv.run("put T k v")
    status = kv.json("status --wait-healthy")
    assert status["healthy"]
    assert [node["state"] for node in status["nodes"]] == ["up"] * 3
    assert sorted(router["controller"] for router in status["routers"]) == [False, True]
    assert "metadata: ZooKeeper" in kv.run("status").stdout
    assert kv.json("verify T") == {
        "ok": True,
        "partitions": 1,
        "copies": 3,
        "rows": 1,
        "findings": [],
    }
    assert kv.run("verify T").stdout.startswith("ok: 1 row")


def test_a_check_lists_and_counts_every_row_that_would_stop_a_rekey(kv, db):
    emails = {"a": "x", "b": "y", "c": "x", "d": 5, "e": "x"}
    rows = [{"id": id, "email": email} for id, email in emails.items()]
    db.table(kv.table).put_many([*rows, {"id": "f"}])
    result = kv.run("table rekey T --hash email:str --check", exits=1)
    listed = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(*row["key"], row["new_key"], row["problem"]) for row in listed] == [
        ("d", None, "key column 'email' takes str, not int"),
        ("f", None, "the row lacks key column 'email'"),
        *((id, ["x"], "3 rows share the key") for id in "ace"),
    ]
    assert "5 rows would stop the plan: 2 with no new key, and 3 that share one" in result.stderr
    assert kv.rows("table rekey T --hash id:str --check") == []
