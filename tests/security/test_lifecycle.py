"""A secured cluster over time: outages, lost tokens, new members and a new authority."""

import shutil

import pytest
from click.testing import CliRunner

from shardkv import Denied, Unavailable
from shardkv_cli.main import main
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto import admin
from tests.cli.running import Shell
from tests.security.secured import Secured
from tests.waiting import wait_until


def attempt(shell, command):
    return CliRunner().invoke(main, shell.words(command), env=shell.environment)


@pytest.fixture
def own():
    with temporary_cluster(nodes=1, secure=True) as cluster, cluster.connect() as db:
        db.create_table("t", hash="id:int", partitions=1).put({"id": 1})
        yield Secured(cluster, db)


def test_with_no_router_a_node_checks_tokens_and_deletes_nothing_off_the_record(own):
    cluster, revoked = own.cluster, own.new_token("gone", "read")
    own.shell(own.tokens["admin"]).run("token revoke gone")
    wait_until(lambda: "revoked" in attempt(own.shell(revoked, "node1"), "status").stderr)
    table, trail = own.admin.table("t"), own.admin.audit()
    assert table.get(1)
    cluster.kill("router1")
    try:
        with pytest.raises(Unavailable):
            table.delete_range(everything=True, timeout=0.3)
        reader = own.shell(own.tokens["read"], "node1")
        assert reader.rows("get t 1") == [{"id": 1}]
        assert "write role" in reader.error("put t 2 x=y", exits=7)
        assert "revoked" in own.shell(revoked, "node1").error("get t 1", exits=7)
        # It cannot tell a wrong token from one that was made while it was cut off.
        assert "does not know the token" in own.shell("skv_other", "node1").error(
            "get t 1", exits=5
        )
    finally:
        cluster.start("router1")
        cluster.wait_healthy()
    assert own.admin.audit() == trail != []


def test_a_lost_admin_token_is_replaced_and_then_stays_revoked(own):
    cluster, old = own.cluster, own.tokens["admin"]
    old_seed = (cluster.secrets / "admin.sha256").read_text()
    Shell().run(f"security recover {cluster.secrets}")
    new = own.shell((cluster.secrets / "admin.token").read_text())
    cluster.stop("router1")
    cluster.start("router1")
    wait_until(lambda: attempt(new, "token revoke admin").exit_code == 0)

    (cluster.secrets / "members/router1/admin.sha256").write_text(old_seed)
    cluster.stop("router1")
    cluster.start("router1")
    cluster.wait_healthy()
    with cluster.connect(token=old) as db, pytest.raises(Denied, match="revoked"):
        db.admin(admin.ListTokens())


def test_members_of_two_authorities_work_together_while_one_takes_over(own, tmp_path):
    cluster, new = own.cluster, tmp_path / "new"
    Shell().run(f"security init {new} node1")
    both = own.ca.read_bytes() + (new / "ca.pem").read_bytes()
    for folder in (cluster.secrets, *(cluster.secrets / "members").iterdir()):
        (folder / "ca.pem").write_bytes(both)
    shutil.copy(new / "members/node1/identity.pem", cluster.secrets / "members/node1")
    cluster.down()
    cluster.start("router1", "node1")
    assert cluster.add() == "node2"  # Issued now, by the old authority.
    cluster.wait_healthy()
    with cluster.connect() as db:
        assert db.table("t").get(1)
        db.create_table("both", hash="id:int", partitions=2, replicas=2).put({"id": 1})
