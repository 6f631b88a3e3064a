"""Tokens that expire."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from botocore.exceptions import ClientError
from msgspec.structs import replace

from shardkv import ConditionFailed, Denied, InvalidRequest
from shardkv_gateway.tokens import Gate, Watch
from shardkv_net.feed import MapFeed
from shardkv_proto import access, admin
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.protocol import Service
from shardkv_proto.records import Cluster, Steps, Token, encode_record, key_of
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from shardkv_router.controller.catalog import tokens
from shardkv_router.controller.edit import Edit
from tests.grpc.calling import refused
from tests.security.secured import bearer
from tests.waiting import wait_until

DAY_MS = 86_400_000


def test_expiry_ends_all_that_is_open(secured, token_name):
    """Tokens with no limit, for which nothing but the time changes."""
    operator, cluster = secured.admin, secured.cluster
    key = operator.create_token(f"{token_name}-key", "read", expires="3s", aws=True)
    made = operator.create_token(token_name, "read", expires="3s")
    token, said = made.token, f"token '{token_name}' expired at {made.expires:%F %T} UTC"
    with secured.connect(token) as db, secured.channel(cluster.address_of("node2")) as channel:
        request = kv.ChangesRequest(tables=["t"], follow=True)
        stream = KvStub(channel).Changes(request, metadata=bearer(token))
        with pytest.raises(Denied, match=said):
            next(db.changes("t"))
        assert said in refused("UNAUTHENTICATED", lambda call: call, stream).message
    wait_until(lambda: next(each for each in operator.tokens() if each.name == token_name).expired)
    wait_until(lambda: secured.site().post({"type": "GetStatus"}, token=token).status == 401)
    assert said in secured.shell(token).error("status", exits=7)
    with pytest.raises(ClientError, match=r"UnrecognizedClientException.*expired at"):
        secured.dynamodb(key).list_tables()
    assert operator.create_token(token_name, "read").expires is None  # Its name is free.


async def test_it_goes_by_cluster_time():
    feed, ended = MapFeed(), []
    gate, digest = Gate(feed, tokens=True), access.digest_of("secret")
    cluster = Cluster(id="c", metadata="", default_replicas=1)
    token = Token(access.id_of(digest), "web", "read", digest, expires_ms=10 * DAY_MS)

    def publish(record):
        feed.publish(feed.map.revision + 1, {key_of(record): encode_record(record)})

    async def admit():
        return await gate.admit(Service.SESSION, dict(bearer("secret")))

    publish(cluster)
    publish(token)
    feed.forget_clock()
    assert (await admit()).cause == "stale"
    feed.set_clock(9 * DAY_MS)  # By this machine's clock, it expired long ago.
    assert await admit() == token
    Watch(feed, token, ended.append)
    await asyncio.sleep(0)
    assert not ended
    publish(replace(cluster, steps=Steps(time_ms=DAY_MS)))
    assert ended == [(await admit()).reason]
    assert "expired at 1970-01-11 00:00:00 UTC" in ended[0] and not feed.listeners


def test_status_warns_the_holder_and_admins(secured, teams, token_name):
    def is_warned(token):
        return f"token {token_name} expires at" in secured.shell(token).run("status").stdout

    token = secured.admin.create_token(token_name, "read", expires="6d").token
    assert is_warned(token) and is_warned(secured.tokens["admin"])
    assert not is_warned(secured.tokens["write"]) and not is_warned(teams.tokens["admin"])
    secured.admin.revoke_token(token_name)
    assert not is_warned(secured.admin.create_token(token_name, "read", expires="8d").token)


def test_an_expiring_admin_makes_no_token_that_outlasts_it(secured, token_name):
    maker = secured.admin.create_token(token_name, "admin", expires=timedelta(days=30))
    with secured.connect(maker.token) as db:
        for expires in (None, "never", "31d"):
            with pytest.raises(Denied, match="may not make a token that lasts longer"):
                db.create_token(f"{token_name}-2", "read", expires=expires)
        db.create_token(f"{token_name}-2", "read", expires=maker.expires)


def test_bad_expiries_are_refused(secured, token_name):
    shell = secured.shell(secured.tokens["admin"])
    for text in ("90", "0s", "keep", "''", "2001-01-01T00:00:00Z"):
        assert "expiry" in shell.error(f"token create {token_name} --role read --expires {text}")
    with pytest.raises(InvalidRequest, match="no time zone"):
        secured.admin.create_token(token_name, "read", expires=datetime(2100, 1, 1))
    made = shell.json(f"token create {token_name} --role read --expires 2100-01-01T00:00:00Z")
    assert datetime.fromisoformat(made["expires"]) == datetime(2100, 1, 1, tzinfo=UTC)


class Catalog:
    def __init__(self):
        self.map, self.now_ms = ClusterMap(), 1

    def order(self, command):
        answer = tokens.execute(command, self.map, self.now_ms, edit := Edit())
        self.map.apply(self.map.revision + 1, edit.changes)
        return answer

    def create(self, name, **options):
        self.order(admin.CreateToken(name, "admin", access.digest_of(name), **options))

    def revoke(self, name):
        self.order(admin.RevokeToken(access.id_of(access.digest_of(name))))


def test_only_a_full_admin_stands_in_for_the_last():
    catalog = Catalog()
    catalog.create("first")
    catalog.create("limited", tables=("*",))
    catalog.create("expiring", expires_ms=DAY_MS)
    with pytest.raises(ConditionFailed, match="last admin token"):
        catalog.revoke("first")
    catalog.create("second")
    for name in ("first", "limited", "expiring"):
        catalog.revoke(name)
    assert [each.name for each in catalog.order(admin.ListTokens())] == ["second"]


def test_expired_tokens_make_room(monkeypatch):
    monkeypatch.setattr(tokens, "TOKENS_MAX", 2)
    catalog = Catalog()
    catalog.create("a", expires_ms=10)
    catalog.create("b", expires_ms=20)
    catalog.now_ms = 10
    catalog.create("c")
    with pytest.raises(InvalidRequest, match="at most 2 tokens"):
        catalog.create("d")
    assert [each.name for each in catalog.order(admin.ListTokens())] == ["b", "c"]
