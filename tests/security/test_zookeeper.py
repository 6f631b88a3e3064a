"""Credentials, ACLs and TLS, against a real ZooKeeper."""

from contextlib import closing, suppress

import pytest
from kazoo.exceptions import NoAuthError

from shardkv import Denied
from shardkv_deploy import authority
from shardkv_proto.records import Router
from shardkv_router.metadata.store import Snapshot, StoreLost
from shardkv_router.metadata.zookeeper import ZooKeeperStore
from tests.waiting import wait_until
from tests.zookeeper import ZooKeeper

ME = Router(address="a:1", peer_address="a:2", version="0")


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    authority.create(folder, [], zookeeper_hosts=["127.0.0.1"])
    return folder


@pytest.fixture(scope="module")
def server(secrets, tmp_path_factory):
    with ZooKeeper(tmp_path_factory.mktemp("zookeeper"), tls=secrets / "zookeeper-server") as one:
        yield one


def protected(hosts, secrets):
    files = secrets / "zookeeper-client"
    return closing(ZooKeeperStore(hosts, files / "ca.pem", files / "credentials"))


def write(store, key):
    def elected():
        with suppress(StoreLost):
            return store.elect(ME).term

    wait_until(elected)
    return store.write(elected(), store.read(Snapshot()), {key: b"data"})


def znodes(client, path):
    yield path
    for child in client.get_children(path):
        yield from znodes(client, f"{path}/{child}")


@pytest.mark.parametrize("root", ["/new", "/once-open"])
def test_every_znode_is_closed_to_others(server, secrets, root):
    if root == "/once-open":
        with closing(ZooKeeperStore(server.hosts + root)) as before:
            write(before, "old")
    with (
        protected(server.tls_hosts + root, secrets) as store,
        closing(ZooKeeperStore(server.hosts + root)) as outsider,
    ):
        written = write(store, "new")
        paths = list(znodes(store.client, root))
        assert len(paths) == 5 + len(written.records)
        wait_until(lambda: outsider.client.connected)
        for path in paths:
            with pytest.raises(NoAuthError):
                outsider.client.get(path)
            with pytest.raises(NoAuthError):
                outsider.client.set(path, b"")
        with pytest.raises(Denied, match="--zookeeper-credentials"):
            outsider.read(Snapshot())


def test_only_the_clusters_own_znodes_are_closed(server, secrets):
    with (
        protected(server.tls_hosts + "/apps/kv/one", secrets) as first,
        closing(ZooKeeperStore(server.hosts + "/apps/kv/two")) as neighbour,
    ):
        write(first, "ours")
        write(neighbour, "theirs")
        assert sorted(neighbour.client.get_children("/apps/kv")) == ["one", "two"]
        with pytest.raises(NoAuthError):
            neighbour.client.get("/apps/kv/one")
        with protected(server.tls_hosts + "/apps", secrets) as above:
            write(above, "ours")
        write(neighbour, "still theirs")


def complaint(store):
    with pytest.raises(StoreLost) as raised:
        store.read(Snapshot())
    return str(raised.value)


def test_the_certificate_must_be_from_the_authority_and_name_the_host(server, secrets):
    with (
        closing(ZooKeeperStore(server.tls_hosts, secrets / "ca.pem")) as misled,
        protected(server.tls_hosts.replace("127.0.0.1", "localhost"), secrets) as misnamed,
    ):
        wait_until(lambda: "TLS: certificate verify failed" in complaint(misled))
        wait_until(lambda: "Hostname mismatch" in complaint(misnamed))


def test_the_systems_authorities_are_not_trusted(server, secrets, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(secrets / "zookeeper-client" / "ca.pem"))
    with closing(ZooKeeperStore(server.tls_hosts, secrets / "ca.pem")) as store:
        wait_until(lambda: store.client.connected or "TLS" in complaint(store))
        assert "TLS: certificate verify failed" in complaint(store)
