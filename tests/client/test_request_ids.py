"""A request id repeats the call that it came from, and no other."""

from contextlib import contextmanager
from decimal import Decimal
from unittest.mock import patch

import pytest

from shardkv import InvalidRequest, OutcomeUnknown
from shardkv.internal.requests.calls import WriteCall
from shardkv.internal.retry import parse_name
from shardkv_proto.operations import Status
from tests.cli.running import Shell
from tests.reshaping.plans import carry_out
from tests.transactions import steps


@contextmanager
def answer_lost():
    """The write takes effect, and its caller is left in doubt."""
    answered = WriteCall._answered

    def lose(call, items, reply):
        if set(reply.statuses) != {Status.OK}:
            answered(call, items, reply)
        else:
            call._settle_all(items, [call.doubt(call._writes[item], "lost") for item in items])

    with patch.object(WriteCall, "_answered", lose), pytest.raises(OutcomeUnknown) as doubt:
        yield doubt


def test_any_other_write_is_refused_whichever_node_it_is_for(make_table):
    table, other = (make_table(hash="id:int", partitions=6, replicas=1) for _ in range(2))
    with answer_lost() as doubt:
        table.update(0, set={"a": 1, "b": 2}, add={"n": 1}, upsert=True)
    same = {"set": {"b": 2, "a": 1}, "add": {"n": 1}, "upsert": True}
    same["request_id"] = id = doubt.value.request_id
    for key in range(1, 20):
        with pytest.raises(InvalidRequest, match="another row"):
            table.update(key, **same)
    with pytest.raises(InvalidRequest, match="another table"):
        other.update(0, **same)
    for call in (
        lambda: table.put({"id": 0}, request_id=id),
        lambda: table.delete(0, request_id=id),
        lambda: table.update(0, **same | {"add": {"n": 2}}),
        lambda: table.update(0, **same, if_version=1),
        lambda: table.update(0, **same, ttl=60),
    ):
        with pytest.raises(InvalidRequest, match="another kind of write, or one with other values"):
            call()
    assert [table.update(0, **same)] == list(table.scan()) == [{"id": 0, "a": 1, "b": 2, "n": 1}]
    assert other.count() == 0


def test_a_node_refuses_a_bare_name_that_it_knows_for_another_write(make_table):
    table = make_table(hash="id:int", partitions=1)
    with answer_lost() as doubt:
        table.put({"id": 0})
    bare = str(parse_name(doubt.value.request_id)._replace(fingerprint=""))
    for call in (
        lambda: table.put({"id": 1}, request_id=bare),
        lambda: table.delete(0, request_id=bare),
    ):
        with pytest.raises(InvalidRequest, match="another write"):
            call()
    assert table.put({"id": 0}, request_id=bare) == table.get(0).version
    assert table.count() == 1


def test_an_atomic_batch_is_repeated_only_whole(make_table):
    table = make_table(hash="id:int", sort="n:int", partitions=1)

    def add(numbers, request_id=None):
        with table.atomic(request_id=request_id) as batch:
            for number in numbers:
                batch.update((0, number), add={"hits": 1}, upsert=True)

    with steps.answer_lost() as doubt:
        add([1, 2])
    for numbers in ([1], [1, 3], [1, 2, 3]):
        with pytest.raises(InvalidRequest, match="request id"):
            add(numbers, doubt.value.request_id)
    add([1, 2], doubt.value.request_id)
    assert [(row["n"], row["hits"]) for row in table.scan()] == [(1, 1), (2, 1)]


def test_a_table_that_is_made_again_is_another_table(db, name):
    table = db.create_table(name, hash="id:int", partitions=1)
    with answer_lost() as old:
        table.put({"id": 0})
    db.drop_table(name)
    again = db.create_table(name, hash="id:int", partitions=1)
    with pytest.raises(InvalidRequest, match="another table"):
        table.put({"id": 0}, request_id=old.value.request_id)
    with answer_lost() as new:
        table.put({"id": 0})
    assert again.put({"id": 0}, request_id=new.value.request_id) == table.get(0).version


def test_a_retry_outlives_a_new_key_and_misuse_is_still_refused(cluster, db, name):
    other = db.create_table(f"{name}_other", hash="id:int", partitions=1)
    with answer_lost() as foreign:
        other.update(0, set={"pay": 100}, upsert=True)
    table, sh = (
        db.create_table(name, hash="id:int", partitions=1),
        Shell(name, SHARDKV_CLUSTER=cluster.address),
    )
    row = {"id": 0, "score": 5, "price": Decimal("0.50")}
    with answer_lost() as put:
        table.put(row)
    with answer_lost() as add:
        table.update(0, add={"n": 1})
    misuse = f"update T 1 --add n=1 --request-id {add.value.request_id}"
    assert "another row" in sh.error(misuse)
    carry_out(sh, "table rekey T --range score:float,price:decimal")
    table = db.table(name)
    table.put(row, request_id=put.value.request_id)
    sh.run(f"update T 5 0.5 --add n=1 --request-id {add.value.request_id}")
    bare = str(parse_name(foreign.value.request_id)._replace(fingerprint=""))
    with pytest.raises(InvalidRequest, match="another write"):
        table.update((5, Decimal("0.5")), add={"n": 1}, request_id=bare)
    with pytest.raises(InvalidRequest, match="another write"), table.atomic(request_id=bare) as tx:
        tx.put(row)
    assert list(table.scan()) == [row | {"n": 1}]
    db.drop_table(other.name)
