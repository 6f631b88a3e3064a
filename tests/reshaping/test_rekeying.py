import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from shardkv import InvalidRequest, OutcomeUnknown
from shardkv.internal.backups.files import PieceWriter
from tests.reshaping.plans import begin_slowly, carry_out, finish, kill_and_restart, meanwhile
from tests.waiting import wait_until

ROWS = 400


@pytest.fixture
def users(db, sh, name):
    table = db.create_table(name, range="id:int", split_at=[200])
    table.put_many(
        {"id": id, "email": f"u{id}", "team": id % 5, "bio": "x" * 100} for id in range(ROWS)
    )
    return table


def partitions_in_all(db):
    return db.status().partitions


def test_a_new_key_keeps_rows_versions_and_indexes(sh, db, users):
    users.create_index("near", on="team:int", scope="local")
    users.create_index("far", on="team:int", scope="global", by="hash", asynchronous=True)
    users.update(7, set={"roles": {"admin", "owner"}})
    users.create_index("roles", on="roles[]:str", scope="global")
    before = {row["email"]: (row, row.version) for row in users.scan()}
    cursor = users.scan_page(limit=3).cursor
    carry_out(sh, "table rekey T --hash email:str --partitions 6")

    shown, renewed = sh.json("table show T"), db.table(users.name)
    assert (shown["hash"], shown["partitions"], shown["rows"]) == (["email:str"], 6, ROWS)
    assert {row["email"]: (row, row.version) for row in renewed.scan()} == before
    assert [row["id"] for row in renewed.query("roles")] == [7]
    assert renewed.verify_index("roles").entries == 2
    assert renewed.put(renewed.get("u7")) > max(version for _, version in before.values())
    for index in ("near", "far"):
        assert renewed.query_count(index, prefix=2, wait=True) == ROWS // 5
        assert renewed.verify_index(index).ok
    for outdated in [
        lambda: users.get(7),
        lambda: users.delete(7),
        lambda: list(users.scan()),
        lambda: list(users.query("near")),
    ]:
        with pytest.raises(InvalidRequest, match=r"now has the hash key \(email:str\)"):
            outdated()
    with pytest.raises(InvalidRequest, match="cursor"):
        renewed.scan_page(cursor=cursor)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"id": 399, "email": "u1"}, ["(1)", "(399)", "would both get the key ('u1')"]),
        ({"id": 0}, ["row (0)", "lacks key column 'email'"]),
        ({"id": 0, "email": 5}, ["row (0)", "takes str, not int"]),
    ],
)
def test_a_write_that_does_not_fit_the_new_key_stops_the_plan(sh, db, users, row, named):
    id = begin_slowly(sh, "table rekey T --hash email:str --partitions 2")
    users.put(row)
    before = list(users.scan())
    wait_until(lambda: sh.json(f"rebalance show {id}")["state"] == "failed")
    again = carry_out(sh, "table rekey T --hash email:str --partitions 2", exits=1)
    for plan in (sh.json(f"rebalance show {id}"), again):
        assert [text for text in named if text not in plan["outcome"]] == []
        assert f"`shardkv table rekey {users.name} --hash email:str --check`" in plan["outcome"]
    assert list(users.scan()) == before
    wait_until(lambda: partitions_in_all(db) == 2)


def test_an_index_that_is_newer_than_the_plan_must_fit_the_new_key_too(sh, users):
    rekey = "table rekey T --range team:float,id:int"
    id = sh.json(rekey)["id"]
    users.create_index("near", on="team:int", scope="local")
    assert "index near does not fit" in finish(sh, id, exits=1)["outcome"]
    assert "index near does not fit" in sh.error(rekey)
    users.put({"id": ROWS, "team": 2})
    assert users.query_count("near", prefix=2) == ROWS // 5 + 1


def test_a_backup_that_overlaps_the_cutover_holds_the_table_as_it_was(sh, db, users, tmp_path):
    before, reached, resume = list(users.scan()), threading.Event(), threading.Event()
    append = PieceWriter.append

    def pause(writer, rows, added):
        reached.set()
        resume.wait()
        append(writer, rows, added)

    with patch.object(PieceWriter, "append", pause), ThreadPoolExecutor() as pool:
        backup = pool.submit(db.backup, tmp_path, [users.name])
        try:
            assert reached.wait(60)
            assert sh.json("table rekey T --hash email:str --approve")["state"] == "done"
            db.table(users.name).delete("u399")
        finally:
            resume.set()
        backup.result()
    db.restore(tmp_path, {users.name: "restored"})
    assert list(db.table("restored").scan()) == before


def test_cancelling_or_dropping_leaves_nothing_behind(sh, db, users):
    users.create_index("far", on="team:int", scope="global")
    assert "holds int" in sh.error("table rekey T --hash id:str")
    assert "already" in sh.error("table rekey T --range id:int", exits=4)
    id = begin_slowly(sh, "table rekey T --hash id:int")
    assert [table["name"] for table in sh.json("table list")] == [users.name]
    sh.run(f"rebalance pause {id}")
    assert db.verify(users.name).rows == ROWS
    sh.run(f"rebalance cancel {id}")
    assert (users.count(), partitions_in_all(db)) == (ROWS, 3)

    id = begin_slowly(sh, "table rekey T --hash id:int")
    db.drop_table(users.name)
    wait_until(lambda: sh.json(f"rebalance show {id}")["state"] == "failed")
    assert partitions_in_all(db) == 0


def test_a_new_method_is_taken_up_under_an_open_handle_through_kills(sh, db, cluster, users):
    seen = []

    def add(number):
        name = None
        while True:
            try:
                seen.append(users.update(7, add={"logins": 1}, request_id=name)["logins"])
                return
            except OutcomeUnknown as doubt:
                name = doubt.request_id

    def read(number):
        assert users.get(number % ROWS)["email"] == f"u{number % ROWS}"

    with meanwhile(add, read):
        id = begin_slowly(sh, "table rekey T --hash id:int")
        kill_and_restart(cluster, users.locate(7).primary)
        kill_and_restart(cluster, cluster.names("router")[0])
        finish(sh, id)
    assert seen == list(range(1, len(seen) + 1))
    assert sh.json("table show T")["method"] == "hash"
    assert db.table(users.name).count() == ROWS
