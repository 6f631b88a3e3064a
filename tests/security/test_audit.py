import pytest
from botocore.exceptions import ClientError

import shardkv
from shardkv import Denied
from shardkv_proto import admin
from shardkv_proto.auditing import deletion_event
from shardkv_proto.cluster.audit import Caller
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from tests.dynamodb.clients import client_of
from tests.security.secured import bearer, refusal


def connect(secured, token):
    return shardkv.connect(secured.cluster.address_of("node1"), token=token, ca=secured.ca)


def test_the_trail_names_tokens_and_what_they_were_denied(secured, name):
    secured.admin.create_table(name, hash="id:int", partitions=1)
    with connect(secured, secured.tokens["read"]) as db, pytest.raises(Denied):
        db.table(name).delete_range(everything=True)
    with secured.channel(secured.cluster.address) as channel:
        wipe = kv.DeleteRangeRequest(table=name, everything=True)
        _, why = refusal(KvStub(channel).DeleteRange, wipe, metadata=bearer(secured.tokens["read"]))
        assert "needs the write role" in why
    with connect(secured, secured.tokens["write"]) as db:
        db.table(name).delete_range(everything=True)
        for call in (lambda: db.drop_table(name), db.audit):
            with pytest.raises(Denied, match="admin role"):
                call()
    secured.admin.drop_table(name)
    assert [(e.who, e.role, e.action, e.outcome) for e in secured.admin.audit(name)] == [
        ("admin", "admin", "create table", "ok"),
        ("read-only", "read", "delete range", "denied"),
        ("read-only", "read", "delete range", "denied"),
        ("write-only", "write", "delete range", "ok"),
        ("write-only", "write", "drop table", "denied"),
        ("admin", "admin", "drop table", "ok"),
    ]
    made = [e.details["name"] for e in secured.admin.audit() if e.action == "create token"]
    assert made[:3] == ["admin", "read-only", "write-only"]


def test_one_teams_attempts_on_anothers_table_are_told_only_to_that_team(
    secured, name, monkeypatch
):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    cluster, make = secured.cluster, secured.admin.create_token
    secured.admin.create_table(name, hash="id:str", partitions=1)
    owner = make(f"{name}-owner", "admin", tables=[name])
    other = make(f"{name}-other", "admin", tables=["other_*"], expires="1d")
    key = make(f"{name}-key", "write", aws=True)

    with secured.channel(cluster.address) as channel:
        wipe = kv.DeleteRangeRequest(table=name, everything=True)
        refusal(KvStub(channel).DeleteRange, wipe, metadata=bearer(other.token))
    dynamodb = client_of(
        cluster.dynamodb,
        verify=str(secured.ca),
        aws_access_key_id=key.aws_access_key_id,
        aws_secret_access_key=key.aws_secret_access_key,
    )
    with pytest.raises(ClientError, match="AccessDenied"):
        dynamodb.delete_table(TableName=name)
    with connect(secured, other.token) as db:
        with pytest.raises(Denied):
            db.admin(admin.SplitPartition(name, b"x"))
        assert db.audit() == []
    with connect(secured, owner.token) as db:
        db.drop_table(name)
        assert [(e.who, e.address, e.action, e.outcome) for e in db.audit()][1:] == [
            (other.name, "127.0.0.1", "delete range", "denied"),
            (key.name, "127.0.0.1", "delete table", "denied"),
            (other.name, "127.0.0.1", "split partition", "denied"),
            (owner.name, "127.0.0.1", "drop table", "ok"),
        ]
    for token in (owner, other, key):
        secured.admin.revoke_token(token.name)


def test_not_even_an_admin_writes_an_entry(secured):
    forged = admin.RecordEvent(deletion_event(Caller("someone"), "t", False))
    with pytest.raises(shardkv.InvalidRequest, match="malformed"):
        secured.admin.admin(forged)
