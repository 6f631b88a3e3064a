"""Real clusters whose time of day jumps by a year."""

import os
import time
from datetime import UTC, datetime, timedelta

import pytest

from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.admin import GetClock
from shardkv_proto.operations import request_id
from tests.cli.running import Shell
from tests.waiting import wait_until

YEAR_S = 365 * 86_400

# Python runs this as each process starts.
FALSE_CLOCK = """
import pathlib, time
real_ns, error = time.time_ns, pathlib.Path(__file__).with_name("error")
time.time_ns = lambda: real_ns() + int(error.read_text()) * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


@pytest.fixture
def set_clock(tmp_path, monkeypatch):
    def set_error(seconds):
        (tmp_path / "new").write_text(str(seconds))
        (tmp_path / "new").replace(tmp_path / "error")

    set_error(0)
    (tmp_path / "sitecustomize.py").write_text(FALSE_CLOCK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return set_error


def test_the_only_hosts_jump_deletes_nothing_until_an_operator_follows_it(set_clock):
    with temporary_cluster() as cluster, cluster.connect(timeout=60) as db:
        shell, table = (
            Shell(SHARDKV_CLUSTER=cluster.address),
            db.create_table("t", hash="k:int", ttl="30d"),
        )
        table.put_many({"k": k} for k in range(100))

        def complaint(skew):
            named = (p for p in db.status().problems if f"{skew} cluster time" in p.cause)
            everyone = "node node1, node node2, node node3, router"  # Each reports in its own time.
            return next((p for p in named if everyone in p.cause), None)

        def lasts_a_month_from_today(key):
            table.put({"k": key})
            days = (table.get(key).expires_at - datetime.now(UTC)) / timedelta(days=1)
            return round(days) == 30

        set_clock(YEAR_S)
        assert "`shardkv clock set" in wait_until(lambda: complaint("365 days ahead of")).advice
        assert table.count() == 100
        cluster.down()
        cluster.up()
        assert lasts_a_month_from_today(0)
        assert table.count() == 100

        wait_until(lambda: complaint("365 days ahead of"))
        assert "365 days ahead" in shell.run("clock show").stdout
        assert "there is no node or router" in shell.error("clock set node9 --yes", exits=3)
        shell.run("clock set node1", exits=2)  # Nobody is there to confirm it.
        assert table.count() == 100
        stepped = shell.json("clock set node1 --yes")
        assert max(abs(member["skew_ms"]) for member in stepped["members"]) < 5_000
        wait_until(lambda: table.count() == 0)

        set_clock(0)
        wait_until(lambda: complaint("365 days behind"))
        shell.run("clock set node2 --yes")
        wait_until(lambda: lasts_a_month_from_today(0))
        assert table.count() == 1


def test_hosts_that_agree_step_the_time_and_a_retry_still_applies_once(set_clock):
    def own_host(name, address):
        return ["--host-id", name] if name.startswith("node") else []

    with temporary_cluster(arguments=own_host) as cluster, cluster.connect(timeout=60) as db:
        table = db.create_table("t", hash="k:int")
        table.put({"k": 1, "n": 0})
        name = f"{request_id(db.admin(GetClock()).time_ms, bytes(8)).hex()}-0"
        for error_s in (0, YEAR_S, -YEAR_S):
            set_clock(error_s)
            wanted_s = time.time() + error_s
            wait_until(lambda at=wanted_s: abs(db.admin(GetClock()).time_ms / 1000 - at) < 600)
            assert table.update(1, add={"n": 1}, request_id=name)["n"] == 1
            table.put({"k": 2}, ttl="1h")
