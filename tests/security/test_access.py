"""Tokens, roles and certificates, on one secured cluster."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import get_args

import psutil
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import shardkv
from shardkv import Denied, InvalidRequest
from shardkv_deploy import authority
from shardkv_deploy.chaos.probes import BareSession, read_map
from shardkv_gateway.ports import Ports, ServingOptions
from shardkv_net.commands import Call
from shardkv_net.credentials import Credentials
from shardkv_net.feed import MapFeed, MapUpdate
from shardkv_proto import access, admin, protocol
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.protocol import Service
from shardkv_proto.requests import Body, CheckIndex, Flush, Gets, Request, Writes
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from tests.grpc.calling import refused
from tests.security.secured import bearer, refusal
from tests.waiting import wait_until

ENTRIES = ("router1", "node2")
ROUTES = [("router1", "direct"), ("router1", "router"), ("node2", "any")]
KEYS = (1, 11, 21)  # One in each partition, so that some are relayed.
GET = kv.GetRequest(table="t", key=[kv.Value(integer=1)])
PUT = kv.PutRequest(table="t", fields={"id": kv.Value(integer=99)})


def connect(secured, token, entry="router1", **options):
    return shardkv.connect(secured.cluster.address_of(entry), token=token, ca=secured.ca, **options)


@pytest.mark.parametrize(("entry", "route"), ROUTES)
def test_roles_hold_on_every_route(secured, entry, route):
    with connect(secured, secured.tokens["write"], entry, route=route) as db:
        for key in KEYS:
            db.table("t").put({"id": key, "by": route})
        with pytest.raises(Denied, match="admin role, and token 'write-only' has the write role"):
            db.drop_table("t")
    with connect(secured, secured.tokens["read"], entry, route=route) as db:
        table = db.table("t")
        for key in KEYS:
            with pytest.raises(Denied, match="needs the write role"):
                table.put({"id": key, "by": "a reader"})
            with pytest.raises(Denied, match="needs the write role"):
                table.delete(key)
        assert [row["by"] for row in table.get_many(KEYS)] == [route] * 3
        assert [row["id"] for row in table.scan(lt=30)] == list(KEYS)
        assert db.status().nodes
        assert db.admin(admin.SetPolicy()).policy == "manual"
        assert db.admin(admin.GetClock()).time_ms
        step = admin.SetClock("node1", 0)
        for command in (admin.SetPolicy("auto"), admin.ListTokens(), admin.Verify(), step):
            with pytest.raises(Denied, match="needs the admin role"):
                db.admin(command)


@pytest.mark.parametrize("entry", ENTRIES)
def test_kv_wants_a_token_with_the_role(secured, entry):
    with secured.channel(secured.cluster.address_of(entry)) as channel:
        stub, reader = KvStub(channel), bearer(secured.tokens["read"])
        assert refusal(stub.Get, GET)[0] == StatusCode.UNAUTHENTICATED
        assert refusal(stub.Put, PUT, metadata=reader)[0] == StatusCode.PERMISSION_DENIED
        delete = kv.DeleteRequest(table="t", key=GET.key)
        assert refusal(stub.Delete, delete, metadata=reader)[0] == StatusCode.PERMISSION_DENIED
        version = stub.Put(PUT, metadata=bearer(secured.tokens["write"])).version
        get = kv.GetRequest(table="t", key=[PUT.fields["id"]])
        assert stub.Get(get, metadata=reader).row.version == version


def test_a_reader_may_check_its_reads_in_a_transaction_but_not_write(secured):
    with secured.channel(secured.cluster.address_of("node2")) as channel:
        stub, reader = KvStub(channel), bearer(secured.tokens["read"])
        get = kv.GetRequest(table="t", key=[PUT.fields["id"]], for_transaction=True)
        check = kv.TransactRequest(read_tokens=[stub.Get(get, metadata=reader).read_token])
        write = kv.TransactRequest(writes=[kv.Write(put=PUT)])
        refused("PERMISSION_DENIED", stub.Transact, write, metadata=reader)
        assert stub.Transact(check, metadata=reader).version
        stub.Transact(write, metadata=bearer(secured.tokens["write"]))
        refused("ABORTED", stub.Transact, check, metadata=reader)


def test_a_reader_may_make_only_the_kv_calls_that_read(secured):
    reads = {"Get", "GetMany", "Scan", "Count", "Query", "QueryCount"}
    reads |= {"Snapshot", "HoldSnapshot", "Changes"}
    reads |= {"Transact", "DeleteRange"}  # These are judged once the request has been read.
    with secured.channel(secured.cluster.address_of("node2")) as channel:
        for method in kv.DESCRIPTOR.services_by_name["Kv"].methods:
            call = channel.unary_stream(f"/shardkv.v1.Kv/{method.name}")
            for token, code in [
                ("", "UNAUTHENTICATED"),
                (
                    secured.tokens["read"],
                    "INVALID_ARGUMENT" if method.name in reads else "PERMISSION_DENIED",
                ),
                (secured.tokens["write"], "INVALID_ARGUMENT"),
            ]:
                failure = refused(code, call, b"\xff", metadata=bearer(token) if token else ())
                assert (failure.kind == failure.DENIED) == (code != "INVALID_ARGUMENT")


def test_revoking_ends_kv_streams(secured, token_name):
    reader = bearer(secured.new_token(token_name, "read"))
    with secured.channel(secured.cluster.address) as channel:
        stub = KvStub(channel)
        streams = [
            stub.Changes(kv.ChangesRequest(tables=["t"], follow=True), metadata=reader),
            stub.HoldSnapshot(kv.SnapshotRequest(tables=["t"]), metadata=reader),
        ]
        assert all(map(next, streams))
        secured.shell(secured.tokens["admin"]).run(f"token revoke {token_name}")
        for stream in streams:
            assert "revoked" in refused("UNAUTHENTICATED", lambda call: call, stream).message


def test_what_is_not_listed_needs_admin(secured):
    commands = {command.__name__ for command in get_args(admin.AnyCommand)}
    kinds = {body.__struct_config__.tag for body in get_args(Body)}
    calls = {
        f"/{service.full_name}/{method.name}"
        for service in kv.DESCRIPTOR.services_by_name.values()
        for method in service.methods
    }
    others = {"GetPolicy", "CreateOwn", "validations", *Service}
    assert access.NEEDS.keys() <= commands | kinds | calls | others

    load = Writes(bytes(16), [Write(0, b"p", Kind.LOAD, b"")])
    with closing(secured.session(secured.cluster.address, secured.tokens["write"])) as session:
        for body in (load, CheckIndex(0), Flush(0, [], [(b"e", b"p")])):
            assert session.ask(Request("", 0, body)).status == Status.DENIED
    address, writer = secured.cluster.address, secured.tokens["write"]
    for text in (b'{"type":"Future"}', b'{"type":"DropTable","table":1,"type":"GetStatus"}'):
        with closing(secured.session(address, writer, Service.COMMAND)) as stream:
            stream.send(Call(text))
            with pytest.raises(Denied, match="admin role"):
                stream.receive(bytes)


def test_each_refusal_is_one_clear_line(secured, tmp_path):
    authority.create(tmp_path, [])
    token, command = secured.tokens["read"], "get t 1 --timeout 200"
    for shell, expected in [
        (secured.shell(""), "needs a token: set SHARDKV_TOKEN"),
        (secured.shell("", "node1"), "needs a token: set SHARDKV_TOKEN"),
        (secured.shell(access.new_secret()), "not one of this cluster's"),
        (secured.shell(access.digest_of(token)), "not one of this cluster's"),
        (secured.shell("", ca=""), "it needs TLS"),
    ]:
        line = shell.error(command, exits=7)
        assert expected in line
        assert "skv_" not in line
    assert "write role" in secured.shell(token).error("put t 1 x=y", exits=7)

    # In a process of its own, where a library could add lines to stderr.
    misled = secured.shell(token, ca=tmp_path / "ca.pem")
    with misled.spawn(command, stderr=subprocess.PIPE, text=True) as process:
        (line,) = process.stderr
    assert process.returncode == 7
    assert "not from the authority given" in line


def test_tls_to_a_plain_cluster_is_refused(secured, cluster):
    db = shardkv.connect(cluster.address, token=secured.tokens["read"], ca=secured.ca, timeout=200)
    with db, pytest.raises(Denied, match="does not use TLS"):
        db.status()


def test_a_plain_cluster_makes_no_tokens(db):
    with pytest.raises(InvalidRequest, match="checks no tokens"):
        db.admin(admin.CreateToken("early", "admin", access.digest_of(access.new_secret())))


async def test_an_expired_certificate_is_named(tmp_path):
    authority.create(tmp_path, ["old"], days=-0.5)
    options = ServingOptions(listen="127.0.0.1:0", tls=tmp_path / "members/old")
    ports = Ports(options, options.credentials(), MapFeed())
    await ports.clients.start()
    try:
        async with shardkv.aio.connect(ports.address, ca=tmp_path / "ca.pem") as db:
            with pytest.raises(Denied, match="has expired"):
                await db.status()
    finally:
        await ports.clients.stop(None)


def test_bad_client_settings_are_refused_before_connecting(secured, tmp_path):
    (tmp_path / "junk").write_text("junk")
    for options, expected in [
        ({"token": "skv_secret", "ca": ""}, "never sent without TLS"),
        ({"token": "skv_secret\nx: y", "ca": secured.ca}, "malformed"),
        ({"ca": tmp_path / "junk"}, "not an authority's certificate"),
        ({"ca": tmp_path / "absent"}, "No such file"),
    ]:
        with pytest.raises(InvalidRequest, match=expected) as raised:
            shardkv.connect(secured.cluster.address, **options)
        assert "skv_secret" not in str(raised.value)


def test_revoking_ends_open_streams_and_is_for_good(secured, token_name):
    shell = secured.shell(secured.tokens["admin"])
    token = shell.run(f"token create {token_name} --role write").stdout.strip()
    listed = {"name": token_name, "role": "write", "tables": [], "expires": None, "expired": False}
    assert listed in shell.json("token list")
    assert "already exists" in shell.error(f"token create {token_name} --role read", exits=4)

    address = secured.cluster.address_of("node1")
    with (
        connect(secured, token, timeout=200) as db,
        closing(secured.session(address, token, Service.MAP)) as updates,
        closing(secured.session(address, token, Service.COMMAND)) as command,
        closing(secured.session(address, token)) as session,
    ):
        table = db.table("t")
        table.get_many(KEYS)
        assert session.greeting.node
        shell.run(f"token revoke {token_name}")
        with pytest.raises(Denied, match="revoked"):
            while True:
                updates.receive(MapUpdate)
        command.send(Call(b'{"type":"GetRevision"}'))
        with pytest.raises(Denied, match="revoked"):
            command.receive(bytes)
        with pytest.raises(OSError, match=r"hung up|reset|EOF|pipe"):
            session.ask(Request(session.greeting.node, 0, Gets([b"p"])))

        def denied(call):
            try:
                call()
            except Denied as error:
                return "revoked" in str(error)

        for call in (lambda: table.get(1), lambda: table.get(11), db.status):
            wait_until(lambda call=call: denied(call))

    secured.admin.admin(admin.CreateToken(token_name, "write", access.digest_of(token)))  # A retry.
    assert "revoked" in secured.shell(token).error("status", exits=7)
    assert token not in shell.error(f"token revoke {token}", exits=3)


@pytest.mark.parametrize("scope", ["local", "global"])
def test_a_reader_queries_indexes_and_only_an_admin_makes_them(secured, name, scope):
    made = secured.admin.create_table(name, hash="id:int", partitions=2)
    made.create_index("by_tag", on="tag:str", scope=scope)
    made.put({"id": 1, "tag": "a"})
    with connect(secured, secured.tokens["read"], route="router") as db:
        table = db.table(name)
        assert [row["id"] for row in table.query("by_tag", prefix=("a",), wait=True)] == [1]
        assert [index.name for index in table.indexes()] == ["by_tag"]
        with pytest.raises(Denied, match="admin role"):
            table.drop_index("by_tag")


def test_the_last_admin_token_stays(secured):
    shell = secured.shell(secured.tokens["admin"])
    assert "last admin token" in shell.error("token revoke admin", exits=4)


def test_no_client_makes_a_seed_token(secured, token_name):
    with pytest.raises(InvalidRequest, match="only a router"):
        secured.admin.admin(admin.CreateToken(token_name, "read", "0" * 64, seed=True))


def test_a_plan_is_approved_in_the_name_of_the_token(secured, name):
    secured.admin.create_table(name, hash="id:int", partitions=1, replicas=1)
    with connect(secured, secured.tokens["admin"], "node3") as db:
        plan = db.admin(admin.AlterTable(name, 2, "once", who="someone else"))
        plan = db.admin(admin.SteerPlan(plan.id, "approve", who="someone else"))
        assert plan.approved_by == "admin"
        wait_until(lambda: db.admin(admin.GetPlan(plan.id)).state == "done")


def test_only_members_get_the_hashes_of_tokens(secured):
    known = secured.client_map()
    assert not known.tokens
    member = Credentials.of_member(secured.cluster.secrets / "members/node1")
    for record in (next(iter(known.nodes.values())), known.controller):
        assert read_map(record.peer_address, member).tokens


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_session_wants_tls_and_a_token(secured, entry):
    address = secured.cluster.address_of(entry)
    for token, reason in [("", "needs a token"), (access.new_secret(), "not one of this")]:
        with closing(secured.session(address, token)) as session:
            assert (reason in session.greeting.refusal, session.greeting.is_denied) == (True, True)
            with pytest.raises(OSError, match=r"hung up|reset|EOF|pipe"):
                session.ask(Request("", 0, Gets([b"p"])))
    with closing(BareSession(address, 60)) as session:
        assert "it needs TLS" in session.greeting.refusal
        with pytest.raises(OSError, match=r"hung up|reset|pipe"):
            session.ask(Request("", 0, Gets([b"p"])))


@pytest.mark.parametrize("service", Service)
def test_only_members_open_wires_to_a_peer_port(secured, tmp_path, service):
    known, for_all = secured.client_map(), ("session", "map", "command", "introduction")
    of_node = service in (*for_all, "replication", "node")
    server = next(iter(known.nodes.values())) if of_node else known.controller
    client = Credentials.of_client(secured.tokens["admin"], secured.ca)
    authority.create(tmp_path, ["stranger"])
    stranger = Credentials.of_member(tmp_path / "members/stranger")
    stranger.calling.load_verify_locations(secured.ca)
    ours = Credentials.of_member(secured.cluster.secrets / "members/node1")

    def refusal_at(address, credentials):
        with closing(BareSession(address, 60, credentials, service)) as session:
            return session.greeting.refusal

    for credentials in (client, stranger):
        with pytest.raises(OSError, match=r"hung up|reset|EOF|pipe|alert"):
            refusal_at(server.peer_address, credentials)
    assert "it needs TLS" in refusal_at(server.peer_address, Credentials())
    assert not refusal_at(server.peer_address, ours)
    expected = "" if service in for_all else "this address has no such service"
    assert refusal_at(server.address, client) == expected


def test_a_node_of_another_cluster_is_told_why_it_cannot_join(secured, tmp_path):
    authority.create(tmp_path, ["stranger"])
    command = (
        f"node --name stranger --data {tmp_path}/data --listen 127.0.0.1:0 "
        f"--routers {secured.cluster.address} --tls {tmp_path}/members/stranger"
    )
    with secured.shell("").spawn(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            warning = next(e for e in map(json.loads, process.stderr) if e["level"] == "warning")
        finally:
            process.terminate()
    assert "not from the authority given" in warning["message"]
    assert "stranger" not in [node.name for node in secured.admin.status().nodes]


@pytest.mark.parametrize("entry", ENTRIES)
def test_health_and_reflection_need_no_token(secured, entry):
    with secured.channel(secured.cluster.address_of(entry)) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for service in ("", "shardkv.v1.Kv", "metadata"):
            answer = check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
        described = ProtoReflectionDescriptorDatabase(channel)
        assert "shardkv.v1.Kv" in described.get_services()
        assert described.FindFileContainingSymbol("shardkv.v1.Kv").name.endswith("kv.proto")


def test_releases_that_cannot_talk_are_told_so_by_name(secured, monkeypatch):
    shell = secured.shell(secured.tokens["read"])
    monkeypatch.setattr(protocol, "OURS", "0-0 0.0.1")
    assert "program (shardkv 0.0.1) is too old" in shell.error("status", exits=7)
    monkeypatch.setattr(protocol, "OURS", f"{protocol.NEWEST}-99 9.0")
    assert shell.json("status")["nodes"]
    peer_address = secured.client_map().controller.peer_address
    monkeypatch.setattr(protocol, "OURS", "98-99 9.0")
    assert "program (shardkv 9.0) is too new" in shell.error("status", exits=7)

    member = Credentials.of_member(secured.cluster.secrets / "members/node1")
    with closing(BareSession(peer_address, 60, member, Service.HEARTBEATS)) as stream:
        assert "program (shardkv 9.0) is too new" in stream.greeting.refusal


def test_a_client_needs_only_stubs_generated_from_the_proto_files(secured, tmp_path):
    proto = Path(__file__).parents[2] / "proto/shardkv_proto/v1"
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    generate = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto}", *outputs, "kv.proto"]
    subprocess.run(generate, check=True)
    secured.admin.create_table("posts", hash="user:str", sort="n:int:desc")
    script = Path(__file__).with_name("foreign_client.py").read_text()
    done = subprocess.run(
        [sys.executable, "-c", script, secured.cluster.address, secured.ca],
        input=secured.tokens["write"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert json.loads(done.stdout) == {"got": "post 3", "pages": [[4, 3], [2, 1], [0]]}
    assert secured.admin.table("posts").get(("ada", 4))["text"] == "post 4"


def test_plans_that_quote_a_key_or_a_row_keep_it_out_of_the_log(secured, name):
    db = secured.admin
    table = db.create_table(name, hash="user:str", sort="n:int", partitions=1)
    table.put({"user": "celebrity", "n": 1, "age": "undisclosed"})
    prefix = table.schema.prefix(("celebrity",))
    salt = db.admin(admin.SaltKey(name, prefix, 2, "salt"))
    assert "celebrity" in repr(salt)
    db.admin(admin.SteerPlan(salt.id, "cancel"))

    rekey = db.admin(admin.RekeyTable(name, Schema.parse(hash="age:int"), "rekey"))
    db.admin(admin.SteerPlan(rekey.id, "approve"))
    wait_until(lambda: "celebrity" in repr(db.admin(admin.GetPlan(rekey.id))))

    for member in secured.cluster.names():
        log = secured.cluster.log_path(member).read_text()
        assert "celebrity" not in log
        assert "undisclosed" not in log


def test_no_secret_or_row_is_in_logs_data_or_arguments(secured):
    cluster = secured.cluster
    secured.admin.table("t").put({"id": 31415926, "text": "confidential"})
    for name in cluster.names():
        log = cluster.log_path(name).read_text()
        for line in log.splitlines():
            assert json.loads(line).keys() == {"time", "level", "logger", "message"}, line
        assert not any(word in log for word in ("confidential", "31415926", "skv_"))
        assert "skv_" not in " ".join(psutil.Process(cluster.pid(name)).cmdline())
    kept = b"".join(path.read_bytes() for path in cluster.data_dir("router1").rglob("*.mdb"))
    for token in secured.tokens.values():
        assert access.digest_of(token).encode() in kept
        assert token.encode() not in kept
