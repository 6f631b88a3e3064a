"""The chaos workload catches a port that lies to it."""

from random import Random

import pytest

from shardkv_deploy.chaos.workloads import Caller
from shardkv_deploy.chaos.workloads.dynamodb import DynamoDb, Endpoint


def loses_items(operation, answer):
    return {} if operation == "GetItem" else answer


def hides_deletes(operation, answer):
    records = [each for each in answer.get("Records", ()) if each["eventName"] != "REMOVE"]
    return answer | {"Records": records}


def repeats_a_record(operation, answer):
    records = answer.get("Records")
    return answer | {"Records": [records[0], *records]} if records else answer


def tears_transactions(operation, answer):
    responses = answer.get("Responses")
    return {"Responses": [responses[0], {}]} if responses else answer


@pytest.mark.parametrize(
    ("lie", "complaint"),
    [
        (loses_items, "not linearizable"),
        (hides_deletes, "does not rebuild the table"),
        (repeats_a_record, "do not follow from the one before"),
        (tears_transactions, "seen in part"),
    ],
)
def test_a_lie_is_caught(db, name, monkeypatch, lie, complaint):
    workload, call = DynamoDb(db, name), Endpoint.call
    monkeypatch.setattr(Endpoint, "call", lambda at, op, **fields: lie(op, call(at, op, **fields)))
    caller = Caller("caller", db, workload.table, Random(1))
    for _ in range(80):
        workload.step(caller)
    assert complaint in "\n".join(workload.check())
