"""Unique indexes on a real cluster, through each way there is to write a row."""

import asyncio
import json
from decimal import Decimal

import pytest

from shardkv import ConditionFailed, Conflict, InvalidRequest, NotFound, PartialWrite, aio
from tests.cli.running import Shell
from tests.waiting import wait_until


@pytest.fixture
def users(table):
    table.create_index("by_email", on="email:str", scope="global", unique=True)
    table.put_many([{"id": 1, "email": "ada@x"}, {"id": 2, "email": "bob@x"}])
    return table


def taken(by=1):
    return pytest.raises(ConditionFailed, match=rf"'by_email' is unique, and row \({by}\) already")


def emails(table):
    found = {row["id"]: row["email"] for row in table.query("by_email")}
    assert found == {row["id"]: row["email"] for row in table.scan() if row.get("email")}
    verification = table.verify_index("by_email")
    assert (verification.ok, verification.entries) == (True, len(found))
    return found


def find(tx, table, email):
    return next(tx.query(table, "by_email", prefix=email), None)


def test_every_kind_of_write_is_refused_a_taken_value(db, users):
    with taken() as refusal:
        users.put({"id": 3, "email": "ada@x"}, if_absent=True)
    assert (refusal.value.code, refusal.value.row) == ("taken", None)
    with taken():
        users.update(2, set={"email": "ada@x"})
    with taken():
        users.update(3, set={"email": "ada@x"}, upsert=True)
    with taken(), users.atomic() as batch:
        batch.put({"id": 4, "email": "new@x"})
        batch.put({"id": 5, "email": "ada@x"})
    for write in users.put_many, users.load:
        with pytest.raises(PartialWrite, match="by_email") as partly:
            write([{"id": 6, "email": "eve@x"}, {"id": 7, "email": "ada@x"}])
        assert partly.value.failed == [{"id": 7, "email": "ada@x"}]
    rows = [{"id": 20 + n, "email": f"{n % 3}@x"} for n in range(5)]
    with pytest.raises(InvalidRequest, match="nothing was loaded: row 4: row 1 has the same email"):
        users.load(rows)
    users.put({"id": 1, "email": "ada@x", "age": 36})
    users.put_many([{"id": 8}, {"id": 9}, {"id": 10, "email": None}, {"id": 11, "email": None}])
    assert emails(users) == {1: "ada@x", 2: "bob@x", 6: "eve@x"}
    assert users.query_count("by_email", gte="b") == 2


def test_a_value_is_free_as_soon_as_its_row_has_lost_it(users):
    ways = [
        lambda id: users.delete(id),
        lambda id: users.update(id, set={"email": "other@x"}),
        lambda id: users.put({"id": id}),
        lambda id: users.delete_many([id]),
        lambda id: users.delete_range(where=[("id", "=", id)]),
        lambda id: (users.update(id, ttl=0.05), wait_until(lambda: not users.count(where=where))),
    ]
    where = [("email", "=", "it@x")]
    for id, lose in enumerate(ways, 10):
        users.put({"id": id, "email": "it@x"})
        lose(id)
    users.put({"id": 3, "email": "it@x"})
    assert emails(users) == {1: "ada@x", 2: "bob@x", 3: "it@x", 11: "other@x"}


def test_of_many_callers_one_gets_each_value(cluster, table):
    table.create_index("by_email", on="email:str", scope="global", by="hash", unique=True)
    table.create_index("by_phone", on="phone:int", scope="global", unique=True)

    async def race():
        async with aio.connect(cluster.address) as db:
            users = await db.table(table.name)

            async def sign_up(id):
                row = {"id": id, "email": f"{id % 5}@x", "phone": id % 5}
                await (db.transact(lambda tx: tx.put(users, row)) if id % 2 else users.put(row))

            return await asyncio.gather(*map(sign_up, range(60)), return_exceptions=True)

    results = asyncio.run(race())
    winners = [id for id, result in enumerate(results) if result is None]
    assert sorted(id % 5 for id in winners) == [0, 1, 2, 3, 4]
    assert {result.code for result in results if result} == {"taken"}
    assert sorted(row["id"] for row in table.scan()) == winners


def test_several_columns_elements_and_equal_numbers(table):
    table.create_index("seat", on="flight:str,seat:decimal", scope="global", unique=True)
    table.create_index("tags", on="tags[]:str", scope="global", unique=True)
    long = "x" * 1_000
    table.put({"id": 1, "flight": "a", "seat": 1, "tags": ["p", "p", long + "1"]})
    table.put({"id": 2, "flight": "b", "seat": 1, "tags": {"q", long + "2"}})
    table.put_many([{"id": 3, "flight": "a"}, {"id": 4, "flight": "a", "seat": None}])
    with pytest.raises(ConditionFailed, match=r"'seat' .* row \(1\) .* \(flight, seat\)"):
        table.put({"id": 5, "flight": "a", "seat": Decimal("1.0")})
    with pytest.raises(ConditionFailed, match=r"'tags' .* row \(2\)"):
        table.put({"id": 5, "tags": ["r", long + "2"]})
    table.put({"id": 6, "tags": ["r"]})  # The refused write has not kept it.
    assert sorted(row["id"] for row in table.query("seat", prefix="a")) == [1, 3, 4]
    assert [row["id"] for row in table.query("tags")] == [1, 2, 6]
    assert table.verify_index("seat").ok
    assert table.verify_index("tags").ok


def test_a_transaction_passes_values_between_its_rows(db, users):
    with db.transaction() as tx:
        tx.update(users, 1, set={"email": "bob@x"})
        tx.update(users, 2, set={"email": "ada@x"})
    with db.transaction() as tx:
        tx.put(users, {"id": 3, "email": "ada@x"})
        tx.delete(users, 2)
    with taken(by="[45]") as refusal, db.transaction() as tx:
        tx.put(users, {"id": 4, "email": "new@x"})
        tx.put(users, {"id": 5, "email": "new@x"})
    assert refusal.value.index == 1
    assert emails(users) == {1: "bob@x", 3: "ada@x"}


def test_a_transaction_looks_rows_up_and_sees_its_own_writes(db, users):
    with db.transaction() as tx:
        assert find(tx, users, "ada@x") == {"id": 1, "email": "ada@x"}
        assert find(tx, users, "new@x") is None
        tx.put(users, {"id": 2, "email": "new@x"})
        assert find(tx, users, "new@x")["id"] == 2
        assert find(tx, users, "bob@x") is None
        tx.put(users, {"id": 3, "email": "bob@x"})
        assert list(tx.query(users, "by_email", prefix="ada@x", fields=["id"])) == [{"id": 1}]
        assert not list(tx.query(users, "by_email", prefix="ada@x", where=[("id", ">", 1)]))
        for options in {}, {"gte": "a"}, {"prefix": "ada@x", "stale": True}:
            with pytest.raises(InvalidRequest, match="transaction"):
                tx.query(users, "by_email", **options)
        with pytest.raises(NotFound):
            list(tx.query(users, "by_mail", prefix="ada@x"))
    assert emails(users) == {1: "ada@x", 2: "new@x", 3: "bob@x"}


@pytest.mark.parametrize("then", ["reads", "writes", "takes it"])
def test_a_lookup_that_no_longer_holds_is_a_conflict(db, users, then):
    changes = {
        "new@x": lambda: users.put({"id": 3, "email": "new@x"}),
        "ada@x": lambda: users.update(1, set={"email": "eve@x"}),
    }
    for email, change in changes.items():
        with pytest.raises(Conflict), db.transaction() as tx:
            find(tx, users, email)
            change()
            if then != "reads":
                tx.put(users, {"id": 9, "email": email if then == "takes it" else None})
    assert users.get(9) is None


def test_the_maintenance_of_an_entry_is_no_conflict(db, users):
    users.put({"id": 3, "email": "eve@x"})
    users.delete(2)
    with db.transaction() as tx:
        assert (find(tx, users, "eve@x")["id"], find(tx, users, "bob@x")) == (3, None)
        assert users.verify_index("by_email").ok  # It confirms the one, and removes the other.
        tx.put(users, {"id": 4})


def test_a_build_names_two_rows_that_clash_and_leaves_nothing(db, table):
    table.put_many({"id": id, "email": f"{id % 1_199}@x"} for id in range(1_200))
    clash = r"rows (\(0\) and \(1199\)|\(1199\) and \(0\)): both have the same email"
    with pytest.raises(InvalidRequest, match=f"{clash}; mend the row, and create"):
        table.create_index("by_email", on="email:str", scope="global", unique=True)
    with pytest.raises(NotFound):
        db.table(f"{table.name}/by_email")
    table.put({"id": 1_200, "email": "0@x"})
    table.delete_many([1_199, 1_200])
    table.create_index("by_email", on="email:str", scope="global", unique=True)
    with taken(by=700):
        table.put({"id": 1_200, "email": "700@x"})
    assert len(emails(table)) == 1_199


def test_it_holds_in_a_clone_a_restored_table_and_under_a_new_name(db, users, tmp_path):
    name = users.name
    db.backup(tmp_path / "backup", [name])
    db.restore(tmp_path / "backup", {name: f"{name}_restored"})
    db.clone_table(name, f"{name}_clone")
    db.rename_table(name, f"{name}_renamed")
    for table in (db.table(f"{name}_{how}") for how in ("restored", "clone", "renamed")):
        with taken():
            table.put({"id": 3, "email": "ada@x"})
        with db.transaction() as tx:  # It names the index, and never the table.
            assert find(tx, table, "eve@x") is None
        with db.transaction() as tx:
            assert find(tx, table, "eve@x") is None
            tx.put(table, {"id": 3, "email": "eve@x"})
        assert emails(table) == {1: "ada@x", 2: "bob@x", 3: "eve@x"}


def test_from_the_command_line(cluster, table, tmp_path):
    sh = Shell(table.name, SHARDKV_CLUSTER=cluster.address)
    for options in "--local", "--global --async":
        assert "must be global" in sh.error(f"index create T i --on email:str --unique {options}")
    assert sh.json("index create T by_email --on email:str --unique")["unique"]
    again = "index create T by_email --on email:str --global --if-absent"
    assert "another definition" in sh.error(again, exits=4)
    assert "unique" in sh.run("index list T").stdout
    sh.run("put T 1 email=ada@x")
    for command in (
        "put T 2 email=ada@x",
        "update T 2 --upsert --set email=ada@x --where 'not n exists'",
    ):
        assert "'by_email' is unique, and row (1)" in sh.error(command, exits=4)
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"id": 2, "email": "ada@x"}))
    assert "'by_email' is unique" in sh.error(f"import T {rows}", exits=4)
    rows.write_text("\n".join(json.dumps({"id": id, "email": "bob@x"}) for id in (3, 4)))
    assert "line 2: line 1 has the same email" in sh.error(f"import T {rows}")
    assert table.count() == 1
    assert sh.rows("query T by_email ada@x") == [{"id": 1, "email": "ada@x"}]
