import pytest

import shardkv
from shardkv import Denied
from shardkv_proto import admin
from shardkv_proto.auditing import deletion_event
from shardkv_proto.cluster.audit import Caller


def connect(secured, token):
    return shardkv.connect(secured.cluster.address_of("node1"), token=token, ca=secured.ca)


def test_the_trail_names_tokens_and_what_they_were_denied(secured, name):
    secured.admin.create_table(name, hash="id:int", partitions=1)
    with connect(secured, secured.tokens["read"]) as db, pytest.raises(Denied):
        db.table(name).delete_range(everything=True)
    with connect(secured, secured.tokens["write"]) as db:
        db.table(name).delete_range(everything=True)
        for call in (lambda: db.drop_table(name), db.audit):
            with pytest.raises(Denied, match="admin role"):
                call()
    secured.admin.drop_table(name)
    assert [(e.who, e.role, e.action, e.outcome) for e in secured.admin.audit(name)] == [
        ("admin", "admin", "create table", "ok"),
        ("read-only", "read", "delete range", "denied"),
        ("write-only", "write", "delete range", "ok"),
        ("write-only", "write", "drop table", "denied"),
        ("admin", "admin", "drop table", "ok"),
    ]
    made = [e.details["name"] for e in secured.admin.audit() if e.action == "create token"]
    assert made[:3] == ["admin", "read-only", "write-only"]


def test_not_even_an_admin_writes_an_entry(secured):
    forged = admin.RecordEvent(deletion_event(Caller("someone"), "t", False))
    with pytest.raises(shardkv.InvalidRequest, match="malformed"):
        secured.admin.admin(forged)
