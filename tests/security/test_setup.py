"""Files, flags and logs, with no cluster."""

import json
import logging
import socket
import stat

import pytest

from shardkv import InvalidRequest
from shardkv_cli.commands import daemons
from shardkv_gateway.logs import JsonLines
from shardkv_gateway.ports import ServingOptions
from shardkv_net.credentials import PLAIN
from shardkv_proto import access, admin
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_router.controller.catalog import tokens
from shardkv_router.controller.edit import Edit
from shardkv_router.daemon import RouterOptions, check_zookeeper
from shardkv_server.core.storage.store import Damaged
from tests.cli.running import Shell


@pytest.fixture
def secrets(tmp_path):
    Shell().run(f"security init {tmp_path}/secrets r1 n1 --host db.example --zookeeper zk1")
    return tmp_path / "secrets"


def test_init_keeps_its_files_private_and_the_authoritys_key_to_itself(secrets):
    for path in (secrets, *secrets.rglob("*")):
        expected = 0o700 if path.is_dir() else 0o644 if path == secrets / "ca.pem" else 0o600
        assert stat.S_IMODE(path.stat().st_mode) == expected, path
    given_out = b"".join(path.read_bytes() for path in secrets.glob("*/**/*") if path.is_file())
    assert (secrets / "ca.pem").read_bytes() in given_out
    assert (secrets / "ca.key").read_bytes() not in given_out
    assert (secrets / "admin.token").read_bytes().strip() not in given_out


def test_bad_requests_for_certificates_change_nothing(secrets, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, shell = files(), Shell()
    assert "already holds an authority" in shell.error(f"security init {secrets} n2", exits=4)
    assert "cannot name a member" in shell.error(f"security issue {secrets} n2 ../n3")
    assert "not a host name" in shell.error(f"security init {tmp_path}/other n1 --host 'a b'")
    assert "holds no ca.key" in shell.error(f"security recover {tmp_path}", exits=3)
    assert files() == before


def test_a_members_files_are_checked_before_it_starts(secrets):
    folder = secrets / "members/n1"
    options, identity = ServingOptions(listen="127.0.0.1:0", tls=folder), folder / "identity.pem"
    assert "PRIVATE" not in repr(options.credentials())
    identity.chmod(0o644)
    with pytest.raises(InvalidRequest, match="open to every user"):
        options.credentials()
    identity.chmod(0o600)
    identity.write_bytes((folder / "ca.pem").read_bytes())
    with pytest.raises(InvalidRequest, match="not a private key"):
        options.credentials()


@pytest.mark.parametrize("flag", ["listen", "peer_listen"])
@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"])
def test_serving_beyond_loopback_takes_tls_or_insecure(secrets, flag, address):
    addresses = {"listen": "127.0.0.1:1", flag: address}
    with pytest.raises(InvalidRequest, match=r"--tls DIR .* --insecure"):
        ServingOptions(**addresses).credentials()
    assert ServingOptions(**addresses, insecure=True).credentials() == PLAIN
    assert ServingOptions(**addresses, tls=secrets / "members/n1").credentials().identity


def test_both_daemons_refuse_before_they_make_anything(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # Without the check, binding would fail.
        port = taken.getsockname()[1]
        shell = Shell(SHARDKV_LISTEN=f"0.0.0.0:{port}", SHARDKV_DATA=str(tmp_path / "data"))
        for command in ("router", f"node --name n --routers 127.0.0.1:{port}"):
            assert "beyond loopback" in shell.error(command)
    assert not (tmp_path / "data").exists()


def test_a_secured_router_wants_a_remote_zookeeper_protected_too(tmp_path):
    def check(zookeeper="127.0.0.1:1,192.0.2.1:1/app", **options):
        check_zookeeper(RouterOptions(listen="127.0.0.1:0", zookeeper=zookeeper, **options))

    for options in (
        {"tls": tmp_path},
        {"tls": tmp_path, "zookeeper_ca": tmp_path},
        {"zookeeper_credentials": tmp_path},
    ):
        with pytest.raises(InvalidRequest, match=r"192\.0\.2\.1:1 is beyond loopback"):
            check(**options)
        check(**options, insecure=True)
        check("127.0.0.1:1,[::1]:1", **options)
    check(tls=tmp_path, zookeeper_ca=tmp_path, zookeeper_credentials=tmp_path)


def test_every_daemon_flag_has_a_variable():
    for option in (*daemons.router.params, *daemons.node.params):
        assert option.envvar == "SHARDKV" + option.opts[0][1:].replace("-", "_").upper()


def test_text_cannot_forge_a_line_of_the_log():
    text = 'a"}\n{"level": "error"}\r\x1b[2J\u2028\udcff'
    line = JsonLines().format(logging.makeLogRecord({"msg": text, "levelname": "INFO"}))
    assert line.isprintable()
    assert (json.loads(line)["level"], json.loads(line)["message"]) == ("info", text)


def test_damage_is_reported_without_the_key():
    assert str(Damaged(b"ada")) == str(Damaged(b"bob"))


def test_token_records_are_bounded_and_seeds_never_forgotten(monkeypatch):
    monkeypatch.setattr(tokens, "TOKENS_MAX", 2)
    monkeypatch.setattr(tokens, "REVOKED_KEPT_MAX", 2)
    known = ClusterMap()

    def order(command):
        tokens.execute(command, known, 0, edit := Edit())
        known.apply(known.revision + 1, edit.changes)

    def create(name):
        order(admin.CreateToken(name, "read", access.digest_of(name), seed=name == "seed"))

    for name in ("seed", "a", "b", "c"):
        create(name)
        order(admin.RevokeToken(access.id_of(access.digest_of(name))))
    assert {token.name for token in known.tokens.values()} == {"seed", "b", "c"}
    create("d")
    create("e")
    with pytest.raises(InvalidRequest, match="at most 2 tokens"):
        create("f")
