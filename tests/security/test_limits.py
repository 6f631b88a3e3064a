"""What a token that is limited to some tables can do, and what it is kept from."""

from contextlib import closing

import pytest
from botocore.exceptions import ClientError

from shardkv import ConditionFailed, Denied, InvalidRequest, NotFound
from shardkv_proto import admin
from shardkv_proto.access import REQUEST_TOKENS_TABLE, Limit
from shardkv_proto.operations import Status
from shardkv_proto.records import Hold, decode_record
from shardkv_proto.requests import Gets, Request
from tests.waiting import wait_until

DEFINITION = {
    "KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}],
    "AttributeDefinitions": [{"AttributeName": "id", "AttributeType": "S"}],
    "BillingMode": "PAY_PER_REQUEST",
}


@pytest.mark.parametrize(
    ("pattern", "table", "is_covered"),
    [
        ("shop_*", "shop_", True),
        ("shop_*", "shop_items/by_size", True),
        ("shop_*", "shop_items/+next/by_size", True),
        ("shop_*", "Shop_items", False),
        ("shop_*", "workshop_items", False),
        ("shop", "shop_items", False),
        ("a.b", "axb", False),
        ("*_prod", "payroll/by_prod", False),
        ("*", REQUEST_TOKENS_TABLE, False),
    ],
)
def test_patterns(pattern, table, is_covered):
    assert Limit("token", (pattern,)).covers(table) == is_covered


def test_a_limit_includes_only_narrower_ones():
    limit = Limit("token", ("shop_*", "cart", "*_eu_*"))
    assert limit.includes(["shop_*", "shop_a*b", "cart", "*a_eu_*"])
    assert not any(map(limit.includes, ([], ["*"], ["shop*"], ["cart*"], ["cart", "*_e*_*"])))


def test_a_token_stored_by_the_first_release_has_no_limit():
    stored = b'{"format":1,"record":{"id":"a","name":"web","role":"write","digest":"ab"}}'
    token = decode_record("token-a", stored)
    assert token.covers("any") and not token.has_expired(1 << 50)


def test_bad_limits_are_refused(secured, token_name):
    for tables in ([], "", "a,b", "shop_?", "a/b", [7], [f"t{n}" for n in range(33)]):
        with pytest.raises(InvalidRequest, match=r"is empty|not a table's name|at most 32"):
            secured.admin.create_token(token_name, "read", tables=tables)
    with pytest.raises(InvalidRequest, match="not a table's name"):
        secured.admin.admin(admin.CreateToken(token_name, "read", "0" * 64, tables=("[a-z]*",)))


@pytest.mark.parametrize(("entry", "route"), [("router1", "direct"), ("node2", "any")])
def test_an_application_has_its_own_tables_and_no_others(secured, teams, entry, route):
    with secured.connect(teams.tokens["write"], entry, route=route) as db:
        items = db.table("shop_items")
        with db.snapshot() as before:
            db.transact(lambda tx: [tx.put(items, {"id": route + n}) for n in "abc"])
            items.put({"id": route, "size": len(route)})
            assert items.get(route, at=before) is None
        assert [row["id"] for row in items.query("by_size", prefix=len(route))] == [route]
        assert len(list(db.changes(items, since=before.version, follow=False))) == 4
        assert all(table.name.startswith("shop_") for table in db.tables())
        assert db.status().tables == len(db.tables())
        for name in ("payroll", "payroll/by_pay", "no_such_table"):
            with pytest.raises(Denied, match=f"may not use table '{name}'"):
                db.table(name)
        with pytest.raises(NotFound, match="did you mean 'shop_items'"):
            db.table("shop_itemz")


def test_its_map_has_no_name_or_key_of_another_table(secured, teams):
    map = secured.client_map(teams.tokens["read"])
    assert {"shop_items", "shop_items/by_size"} <= map.tables.keys()
    assert all(name.startswith("shop_") for name in map.tables)
    assert all(map.table_of(partition) for partition in map.partitions.values())


def test_the_command_line(secured, teams, token_name, tmp_path):
    operator = secured.shell(secured.tokens["admin"])
    made = f"token create {token_name} --role read --tables 'shop_*' --tables cart --expires 90d"
    shell = secured.shell(operator.run(made).stdout.strip())
    (listed,) = (each for each in operator.json("token list") if each["name"] == token_name)
    assert (listed["tables"], listed["expired"]) == (["shop_*", "cart"], False)
    assert f"shop_* cart  {listed['expires'][:10]}" in operator.run("token list").stdout
    for command in ("get payroll ada", "scan payroll", f"backup {tmp_path}/b payroll"):
        assert "it is limited to shop_*, cart" in shell.error(command, exits=7)
    for command in ("status", "table list", "hot", "table show shop_items", "rebalance list"):
        assert "payroll" not in shell.run(command).output


def test_a_limited_admin_backs_up_restores_and_clones(secured, teams, tmp_path):
    secured.admin.backup(tmp_path / "theirs", ["payroll"])
    with secured.connect(teams.tokens["admin"]) as db:
        db.create_table("shop_kept", hash="id:int", partitions=1).put({"id": 1})
        db.backup(tmp_path / "own")
        assert "payroll" not in "".join(map(str, (tmp_path / "own").rglob("*")))
        db.restore(tmp_path / "own", {"shop_kept": "shop_restored"})
        assert db.clone_table("shop_restored", "shop_clone").get(1) == {"id": 1}
        for refused in (
            lambda: db.restore(tmp_path / "own", {"shop_kept": "elsewhere"}),
            lambda: db.restore(tmp_path / "theirs"),
            lambda: db.clone_table("shop_kept", "elsewhere"),
            lambda: db.clone_table("payroll", "shop_copy"),
        ):
            with pytest.raises(Denied, match="limited to"):
                refused()
        clone = db.table("shop_clone").record
        for name in ("shop_kept", "shop_restored", "shop_clone"):
            db.drop_table(name)
        db.admin(admin.DropTable(clone.id))  # A retry.


def test_a_hold_on_all_tables_is_on_its_own(secured, teams):
    def holds(table):
        return secured.admin.admin(admin.GetHistory(table)).holds

    with secured.connect(teams.tokens["read"]) as db:
        db.admin(admin.PutHold(Hold(id="all", tables=(), version=1, lease_s=60)))
        assert (holds("shop_items"), holds("payroll")) == (1, 0)
        db.admin(admin.ReleaseHold("all"))
        assert holds("shop_items") == 0


def test_a_limit_follows_renames_on_open_connections(secured, teams):
    operator = secured.admin
    operator.create_table("shop_moving", hash="id:int", partitions=1).put({"id": 1, "of": "shop"})
    operator.create_table("staged", hash="id:int", partitions=1).put({"id": 1, "of": "staged"})
    map = secured.client_map()
    leaving = map.tables["shop_moving"]
    node = map.nodes[map.partitions_of(leaving)[0].primary]
    get = Request(node.id, leaving.layout, Gets([leaving.schema.position([1])]))
    with (
        secured.connect(teams.tokens["write"]) as db,
        closing(secured.session(node.address, teams.tokens["write"])) as session,
    ):
        table, feed = db.table("shop_moving"), db.changes("shop_moving")
        assert feed.poll(0) == [] and session.ask(get).status == Status.OK
        operator.rename_table("staged", "shop_moving", swap=True)
        operator.table("staged").put({"id": 2, "of": "others"})
        assert table.get(1)["of"] == "staged"
        with pytest.raises(NotFound, match="renamed to a name that this token may not use"):
            feed.poll(10)
        renamed = secured.client_map().tables["staged"].renamed.revision
        for quoted in (0, renamed, 1 << 40):
            get.renamed = quoted
            assert session.ask(get).status == (Status.DENIED if quoted == renamed else Status.RETRY)
    with secured.connect(teams.tokens["admin"]) as db:
        renames = [each for each in db.audit("shop_moving") if each.action == "rename table"]
        assert [(each.table, each.details["to"]) for each in renames] == [(None, "shop_moving")]
        db.drop_table("shop_moving")


def test_a_tables_hidden_layouts_go_with_it_through_a_rekey(secured, teams, token_name):
    operator = secured.admin
    token = operator.create_token(token_name, "write", tables="events").token
    with secured.connect(token) as db:
        events = db.create_table("events", range="id:int")
        version = events.put({"id": 1, "n": 1})
        plan = operator.plan_rekey("events", hash="id:int", partitions=2)
        operator.approve_plan(plan.id)
        assert db.wait_for_plan(plan.id).state == "done"
        events.put({"id": 1, "n": 2})
        assert db.table("events").get(1, at=version)["n"] == 1
    assert len(secured.client_map(token).tables) == 2  # The old layout holds its history.
    assert all(name.startswith("shop_") for name in secured.client_map(teams.tokens["read"]).tables)
    operator.drop_table("events")


def test_a_limited_writer_creates_its_own_tables_and_indexes(secured, teams):
    with secured.connect(teams.tokens["write"], "node1") as db:
        for _ in range(2):
            carts = db.create_table("shop_carts", hash="id:int", partitions=1, exist_ok=True)
            carts.create_index("by_user", on="user:str", scope="local", exist_ok=True)
        with pytest.raises(Denied, match="may not use table 'payroll'"):
            db.create_table("payroll", range="id:str", exist_ok=True)
        for refused in (
            lambda: db.drop_table("shop_carts"),
            lambda: carts.drop_index("by_user"),
            lambda: db.clone_table("shop_carts", "shop_carts_2"),
        ):
            with pytest.raises(Denied, match="needs the admin role"):
                refused()
    with secured.connect(teams.tokens["read"]) as db, pytest.raises(Denied, match="write role"):
        db.create_table("shop_more", hash="id:int")
    secured.admin.drop_table("shop_carts")


def test_an_unlimited_writer_only_finds_what_exists_as_asked(secured, teams):
    with secured.connect(secured.tokens["write"]) as db:
        payroll = db.create_table("payroll", range="id:str", exist_ok=True)
        payroll.create_index("by_pay", on="pay:int", scope="global", exist_ok=True)
        with pytest.raises(ConditionFailed, match="another key"):
            db.create_table("payroll", hash="id:str", exist_ok=True)
        with pytest.raises(Denied, match="needs the admin role"):
            db.create_table("absent", hash="id:str", exist_ok=True)
        with pytest.raises(Denied, match="needs the admin role"):
            payroll.create_index("absent", on="n:int", scope="local", exist_ok=True)


def test_dynamodb_writers_make_sure_of_their_tables(secured, teams, token_name):
    shop = secured.dynamodb(teams.keys["write"])
    anywhere = secured.dynamodb(secured.admin.create_token(token_name, "write", aws=True))
    with pytest.raises(ClientError, match=r"AccessDeniedException.*admin role"):
        anywhere.create_table(TableName="shop_made", **DEFINITION)
    shop.create_table(TableName="shop_made", **DEFINITION)
    for client in (shop, anywhere):
        with pytest.raises(ClientError, match="ResourceInUseException"):
            client.create_table(TableName="shop_made", **DEFINITION)
    with pytest.raises(ClientError, match=r"AccessDeniedException.*admin role"):
        shop.delete_table(TableName="shop_made")

    add = {
        "TableName": "shop_made",
        "Key": {"id": {"S": "n"}},
        "UpdateExpression": "ADD n :one",
        "ExpressionAttributeValues": {":one": {"N": "1"}},
    }
    # The shop's two keys share their request tokens, and other callers have their own.
    for client, total in [(shop, 1), (secured.dynamodb(teams.keys["admin"]), 1), (anywhere, 2)]:
        client.transact_write_items(TransactItems=[{"Update": add}], ClientRequestToken="order-1")
        assert secured.admin.table("shop_made").get("n")["n"] == total
    with pytest.raises(ClientError, match="AccessDeniedException"):
        shop.scan(TableName=REQUEST_TOKENS_TABLE)
    assert REQUEST_TOKENS_TABLE not in secured.client_map(teams.tokens["admin"]).tables
    secured.admin.drop_table("shop_made")


def test_a_limited_admin_proposes_plans_and_an_operator_approves(secured, teams):
    with secured.connect(teams.tokens["admin"]) as db:
        plan = db.plan_replicas("shop_items", 1)
        with pytest.raises(Denied, match="may not approve a plan"):
            db.approve_plan(plan.id)
        assert plan.id in [each.id for each in db.plans()]
        assert db.cancel_plan(plan.id).state == "cancelled"


def test_a_limited_admin_manages_narrower_tokens(secured, teams, token_name):
    with secured.connect(teams.tokens["admin"]) as db:
        made = db.create_token(token_name, "read", tables=["shop_items", "shop_eu_*"])
        assert made.token not in repr(made)
        names = {each.name for each in db.tokens()}
        assert token_name in names and "admin" not in names
        with secured.connect(made.token) as reader:
            items = reader.table("shop_items")
            db.revoke_token(token_name)

            def is_refused():
                try:
                    items.get("any")
                except Denied as error:
                    return "revoked" in str(error)

            wait_until(is_refused)


def test_the_http_port(secured, teams):
    site, token = secured.site(), teams.tokens["read"]
    answer = site.post({"type": "ListKeySpaces"}, token=token)
    assert answer.headers["Shardkv-Tables"] == "shop_*"
    assert "shop_items" in answer.text and "payroll" not in answer.text
    assert site.request("/metrics", token=token).status == 403
    assert site.request("/metrics", token=secured.tokens["read"]).status == 200
