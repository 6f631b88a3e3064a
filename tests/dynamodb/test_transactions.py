import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from shardkv import Conflict, aio
from shardkv.internal.transactions.attempt import Attempt
from shardkv_deploy.testing import temporary_cluster
from shardkv_gateway.dynamodb.api import Api
from shardkv_gateway.dynamodb.errors import ApiError
from tests.dynamodb.clients import client_of
from tests.dynamodb.plain import Table, plain, refused
from tests.waiting import wait_until

CANCELLED = "Transaction cancelled", "TransactionCanceledException"


@pytest.fixture
def accounts(dynamodb, name):
    table = Table.create(dynamodb, name)
    table.fill({"pk": pk, "cents": 10} for pk in "abc")
    return table


def pay(table, pk, cents, **options):
    request = {
        "Key": {"pk": pk},
        "UpdateExpression": "SET cents = cents - :n",
        "ConditionExpression": "cents >= :n",
    }
    return {"Update": table.request(values={"n": cents}, **request | options)}


def balances(table):
    gets = [{"Get": table.request(Key={"pk": pk}, ProjectionExpression="cents")} for pk in "abc"]
    replies = table.client.transact_get_items(TransactItems=gets)["Responses"]
    return [plain(each["Item"])["cents"] if each else None for each in replies]


def test_each_kind_of_write_commits_across_tables(accounts, dynamodb):
    orders = Table.create(dynamodb, "orders")
    check = accounts.request(Key={"pk": "b"}, ConditionExpression="attribute_exists(cents)")
    reply = dynamodb.transact_write_items(
        TransactItems=[
            pay(accounts, "a", 4),
            {"ConditionCheck": check},
            {"Delete": accounts.request(Key={"pk": "c"})},
            {"Put": orders.request(Item={"pk": "a", "v": "x" * 2_000})},
        ],
        ReturnConsumedCapacity="TOTAL",
    )
    assert [each["WriteCapacityUnits"] for each in reply["ConsumedCapacity"]] == [6, 4]
    assert balances(accounts) == [6, 10, None]
    assert len(orders.get("a")["v"]) == 2_000
    assert dynamodb.list_tables()["TableNames"] == sorted([accounts.name, "orders"])


def test_a_cancellation_gives_the_reason_of_every_write(accounts, dynamodb):
    def reasons(*writes):
        with refused(*CANCELLED) as caught:
            dynamodb.transact_write_items(TransactItems=writes)
        return caught.value.response["CancellationReasons"]

    none, failed, absent, invalid = reasons(
        pay(accounts, "a", 1),
        pay(accounts, "b", 11, ReturnValuesOnConditionCheckFailure="ALL_OLD"),
        pay(accounts, "absent", 1, ReturnValuesOnConditionCheckFailure="ALL_OLD"),
        pay(accounts, "c", 1, UpdateExpression="SET cents = pk - :n"),
    )
    assert none == {"Code": "None"}
    assert plain(failed.pop("Item")) == {"pk": "b", "cents": 10}
    assert failed == absent
    assert (failed["Code"], invalid["Code"]) == ("ConditionalCheckFailed", "ValidationError")
    assert "incorrect data type" in invalid["Message"]
    grow = accounts.request(
        Key={"pk": "b"}, UpdateExpression="SET v = :v, w = :v", values={"v": "x" * 300_000}
    )
    assert "Item size" in reasons(pay(accounts, "a", 1), {"Update": grow})[1]["Message"]
    assert reasons(pay(accounts, "a", 1), pay(accounts, 7, 1))[1]["Code"] == "ValidationError"
    with refused("multiple operations on one item"):
        dynamodb.transact_write_items(TransactItems=[pay(accounts, "a", 1)] * 2)
    assert balances(accounts) == [10, 10, 10]


def test_a_token_makes_a_transaction_take_effect_once(accounts, dynamodb):
    def send(cents):
        writes = [pay(accounts, "a", cents), pay(accounts, "b", -cents)]
        dynamodb.transact_write_items(TransactItems=writes, ClientRequestToken="token")

    with refused(*CANCELLED):  # That does not use the token up.
        send(11)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, [7] * 4))
    with refused("do not match", "IdempotentParameterMismatchException"):
        send(1)
    assert balances(accounts) == [3, 17, 10]


async def test_a_repeat_that_runs_out_of_time_is_not_told_that_it_was_cancelled(
    accounts, dynamodb, cluster, monkeypatch
):
    request = {"TransactItems": [pay(accounts, "a", 7)], "ClientRequestToken": "first"}
    dynamodb.transact_write_items(**request)

    async def conflict(*_):
        raise Conflict("its time has run out")

    monkeypatch.setattr(Attempt, "commit", conflict)
    monkeypatch.setattr(Attempt, "retry", conflict)
    async with aio.connect(cluster.address) as db:
        assert await Api(db).call("TransactWriteItems", json.dumps(request).encode()) == b"{}"
        request["ClientRequestToken"] = "second"
        with pytest.raises(ApiError, match="TransactionConflict"):
            await Api(db).call("TransactWriteItems", json.dumps(request).encode())


def test_a_read_leaves_out_what_has_expired(accounts, db):
    for pk in "ab":  # Twice, since the expiry is logged within a second anyway.
        db.table(accounts.name).update(pk, ttl=datetime(2020, 1, 1, tzinfo=UTC))
        assert balances(accounts) == [None, 10 if pk == "a" else None, 10]


def test_the_first_token_needs_only_a_quorum():
    with temporary_cluster() as cluster, cluster.connect(timeout=60) as db:
        accounts = Table.create(client_of(cluster.dynamodb), "accounts")
        accounts.fill({"pk": pk, "cents": 10} for pk in "abc")

        def send():
            writes = [pay(accounts, "a", 1), pay(accounts, "b", -1)]
            accounts.client.transact_write_items(TransactItems=writes, ClientRequestToken="token")

        cluster.kill("node1")
        wait_until(lambda: sum(node.state == "up" for node in db.status().nodes) == 2)
        send()
        cluster.start("node1")
        cluster.wait_healthy()  # So it has its copies of the tokens.
        send()
        assert balances(accounts) == [9, 11, 10]


def test_readers_see_whole_transfers(accounts, dynamodb):
    def transfer_and_read(number):
        payer, payee = "abc"[number % 3], "abc"[(number + 1) % 3]
        with suppress(dynamodb.exceptions.TransactionCanceledException):
            dynamodb.transact_write_items(
                TransactItems=[pay(accounts, payer, 7), pay(accounts, payee, -7)]
            )
        return tuple(balances(accounts))

    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(transfer_and_read, range(40)))
    assert len(seen) > 1
    assert all(sum(each) == 30 and min(each) >= 0 for each in seen)
