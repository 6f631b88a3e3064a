"""Whoever holds an authority's key can vouch for its cluster's hosts, and for no other site.

Every handshake is with the test's own server, in memory or on loopback, whatever name it bears.
"""

import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from shardkv_deploy import authority
from shardkv_net.credentials import MEMBER_NAME, Credentials
from tests.cli.running import Shell
from tests.security.secured import DIRECT, refusal

OWN = [MEMBER_NAME, "localhost", "127.0.0.1", "::1", "app", "db.example", "192.0.2.1"]
ALLOWED = ["a.b.corp.example", "198.51.100.7"]
OTHERS = ["bank.example", "example", "bank.app", "x.db.example", "192.0.2.2", "2001:db8::1"]


@pytest.fixture
def secrets(tmp_path):
    Shell().run(
        f"security init {tmp_path}/s r1 --host app --host DB.example --host 192.0.2.1 "
        "--allow '*.corp.example' --allow 198.51.100.0/24 --zookeeper 192.0.2.9"
    )
    return tmp_path / "s"


def is_trusted(ca, identity, host):
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(identity)
    calling = ssl.create_default_context(cafile=ca)
    calling.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = calling.wrap_bio(down, up, server_hostname=host)
    for end in (client, serving.wrap_bio(up, down, server_side=True)):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    try:
        client.do_handshake()
    except ssl.SSLCertVerificationError as error:
        assert "subtree violation" in str(error)
        return False
    return True


def grpc_says(ca, key, certificates, name=None):
    server = grpc.server(ThreadPoolExecutor(1))
    serving = grpc.ssl_server_credentials([(key, each) for each in certificates])
    port = server.add_secure_port("127.0.0.1:0", serving)
    server.start()
    options = DIRECT + ([("grpc.ssl_target_name_override", name)] if name else [])
    trust = grpc.ssl_channel_credentials(ca.read_bytes())
    try:
        with grpc.secure_channel(f"127.0.0.1:{port}", trust, options) as channel:
            return refusal(channel.unary_unary("/no/method"), b"")[1]
    finally:
        server.stop(None)


def forged(secrets, host):
    path = secrets.parent / "forged.pem"
    path.write_bytes(authority._identity(authority._load(secrets), "forged", [host], 1))
    return path


def test_it_vouches_for_its_own_hosts_and_no_others(secrets):
    ca = secrets / "ca.pem"
    for host in OWN:
        assert is_trusted(ca, secrets / "members/r1/identity.pem", host), host
    for host in ALLOWED + OTHERS:
        assert is_trusted(ca, forged(secrets, host), host) == (host in ALLOWED), host


def test_grpc_agrees(secrets):
    ca, member = secrets / "ca.pem", Credentials.of_member(secrets / "members/r1")
    for host, name in [("127.0.0.1", None), ("192.0.2.1", "192.0.2.1"), ("app", "db.example")]:
        assert "not found" in grpc_says(ca, member.identity, member.serving_grpc(host), name)
    other = forged(secrets, "bank.example").read_bytes()
    assert "subtree violation" in grpc_says(ca, other, [other], "bank.example")


def test_zookeepers_authority_is_limited_too(secrets):
    ca = secrets / "zookeeper-client/ca.pem"
    assert is_trusted(ca, secrets / "zookeeper-server/identity.pem", "192.0.2.9")
    certificate = x509.load_pem_x509_certificate(ca.read_bytes())
    limits = certificate.extensions.get_extension_for_class(x509.NameConstraints)
    assert limits.critical
    assert {str(each.value) for each in limits.value.permitted_subtrees} == {
        *(MEMBER_NAME, "localhost", "127.0.0.1/32", "::1/128", "192.0.2.9/32")
    }


def test_a_new_host_is_refused_until_it_is_allowed(secrets):
    shell, ca = Shell(), secrets / "ca.pem"
    shell.run(f"security issue {secrets} r2 --host {ALLOWED[0]} --host {ALLOWED[1]}")
    line = shell.error(f"security issue {secrets} r3 --host new.example", exits=4)
    assert not (secrets / "members/r3").exists()
    assert "not a network" in shell.error(f"security allow {secrets} 10.0.0.1/8")
    assert "not a host name" in shell.error(f"security allow {secrets} '10.0.0'")

    shell.run(line.split("`")[1].removeprefix("shardkv "))
    shell.run(f"security issue {secrets} r3 --host new.example")
    for member, host in [("r1", "app"), ("r2", ALLOWED[1]), ("r3", "new.example")]:
        assert is_trusted(ca, secrets / f"members/{member}/identity.pem", host)
        assert (secrets / f"members/{member}/ca.pem").read_bytes() == ca.read_bytes()
    assert not any(is_trusted(ca, forged(secrets, host), host) for host in OTHERS)


def test_an_authority_with_no_limits_works_and_can_be_given_them(secrets, tmp_path):
    shell, ca, identity = Shell(), secrets / "ca.pem", secrets / "members/r1/identity.pem"
    signer = authority._load(secrets)
    name = signer.certificate.subject
    unlimited = (
        authority._draft(name, name, signer.key, 10)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(authority._key_usage(authority=True), critical=True)
        .sign(signer.key, hashes.SHA256())
    )
    ca.write_bytes(unlimited.public_bytes(authority._PEM))
    assert "any site" in shell.run(f"security issue {secrets} r1 --host old.example").stderr
    assert is_trusted(ca, forged(secrets, "bank.example"), "bank.example")
    old_ca, old_identity = tmp_path / "old-ca.pem", tmp_path / "old-identity.pem"
    old_ca.write_bytes(ca.read_bytes())
    old_identity.write_bytes(identity.read_bytes())

    assert "old.example" in shell.run(f"security allow {secrets}").stdout.split()
    assert not is_trusted(ca, forged(secrets, "bank.example"), "bank.example")
    for pair in ((ca, identity), (ca, old_identity), (old_ca, identity)):  # So restarts may roll.
        assert is_trusted(*pair, "old.example")
    member = Credentials.of_member(identity.parent)
    assert "not found" in grpc_says(ca, member.identity, member.serving_grpc("127.0.0.1"))
