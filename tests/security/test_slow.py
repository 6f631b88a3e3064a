import pytest

import shardkv
from shardkv import Denied, F
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from tests.security.secured import bearer


def test_slow_names_the_token_and_shows_a_limited_one_only_its_tables(secured, token_name):
    admin, address = secured.admin, secured.cluster.address
    own, other = (admin.create_table(f"{token_name}_{end}", hash="id:int") for end in "ab")
    try:
        own.put({"id": 1})
        other.put_many({"id": id} for id in range(500))
        token = admin.create_token(token_name, "read", tables=[own.name]).token
        other.count()
        with secured.channel(address) as channel:
            KvStub(channel).Count(kv.ScanRequest(table=own.name), metadata=bearer(token))
        with shardkv.connect(address, token=token, ca=secured.ca, route="router") as db:
            list(db.table(own.name).scan(where=F("v") == 1))
            reads = {(e.who, e.kind) for e in db.slow(own.name) if e.kind in ("scan", "count")}
            assert reads == {(token_name, "scan"), (token_name, "count")}
            assert [each.table for each in db.slow(by="rows", limit=1)] == [own.name]
            with pytest.raises(Denied):
                db.slow(other.name)
    finally:
        admin.drop_table(own.name)
        admin.drop_table(other.name)
