"""/metrics on real routers and nodes, and the alert rules that read it."""

import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import shardkv
from shardkv_deploy.processes import PortClaims
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto import admin
from tests.dashboard.sites import Site
from tests.rebalancing.test_hosts import Machines
from tests.waiting import wait_until

ROOT = Path(__file__).parents[2]
NODES = ("node1", "node2", "node3")


class Watched:
    def __init__(self):
        self.ports, self.sites, self.cluster = PortClaims(), {}, None

    def arguments(self, name, address):
        if name not in self.sites:
            self.sites[name] = Site(f"http://127.0.0.1:{self.ports.claim()}")
        return ["--http", self.sites[name].address]

    def families(self, *members):
        texts = (self.sites[member].request("/metrics").text for member in members)
        return [family for text in texts for family in text_string_to_metric_families(text)]

    def samples(self, *members):
        return [sample for family in self.families(*members) for sample in family.samples]

    def total(self, members, name, **labels):
        samples = [s for s in self.samples(*members) if s.name == f"shardkv_{name}"]
        assert samples, name
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def router(self, name, **labels):
        return self.total(["router1"], name, **labels)


def start():
    watched = Watched()
    with temporary_cluster(arguments=watched.arguments) as cluster, cluster.connect() as db:
        watched.cluster = cluster
        table = db.create_table("t", hash="id:int", partitions=6)
        table.put_many({"id": id, "text": "x" * 500} for id in range(600))
        yield watched
    watched.ports.release()


@pytest.fixture(scope="module")
def watched():
    yield from start()


@pytest.fixture
def own():
    """For a test that changes the nodes."""
    yield from start()


def test_requests_are_counted_and_timed(watched):
    with watched.cluster.connect(route="router") as db:
        table = db.table("t")
        for id in range(10):
            table.get(id)
        with pytest.raises(shardkv.ConditionFailed):
            table.put({"id": 1}, if_absent=True)
    assert watched.total(NODES, "requests_total", kind="gets", status="ok") == 10
    assert watched.total(NODES, "requests_total", status="condition_failed") == 1
    assert watched.router("relayed_requests_total", kind="gets", status="ok") == 10
    assert watched.total(NODES, "rows_total", kind="writes") >= 601
    gets = watched.total(NODES, "requests_total", kind="gets")
    assert watched.total(NODES, "request_seconds_bucket", kind="gets", le="+Inf") == gets
    assert watched.total(NODES, "request_seconds_sum", kind="gets") > 0
    assert watched.total(NODES, "sync_seconds_count", file="log") >= 3
    wait_until(lambda: watched.total(NODES, "copies", state="whole") == 18)


def test_commits_and_conflicts_are_counted(watched):
    with watched.cluster.connect() as db:
        table = db.table("t")
        for _ in range(2):
            db.transact(lambda tx: [tx.update(table, id, add={"n": 1}) for id in range(6)])
        with pytest.raises(shardkv.Conflict), db.transaction() as tx:
            tx.put(table, tx.get(table, 1))
            table.update(1, add={"n": 1})
    assert watched.total(NODES, "transaction_commits_total") == 2
    assert watched.total(NODES, "transaction_conflicts_total") == 1
    wait_until(lambda: watched.total(NODES, "locked_rows") == 0)


def test_a_sound_cluster_has_no_wrong_clock_and_no_crowded_partition(watched):
    assert watched.router("clock_skew_seconds") < 5
    assert watched.router("partitions_crowded") == watched.router("nodes_slow") == 0


def test_the_controller_counts_crowded_partitions():
    assert Machines().execute(admin.GetOutlook()).crowded_partitions == 18


def test_more_tables_make_no_more_series(watched):
    def series():
        return {(s.name, *s.labels.items()) for s in watched.samples("router1", *NODES)}

    before = series()
    with watched.cluster.connect() as db:
        db.create_table("other", range="id:int").put({"id": 1})
        assert series() == before
        db.drop_table("other")


def test_a_dead_node_shows_as_lag_and_as_missing_copies(own):
    wait_until(lambda: own.router("healthy"))
    own.cluster.kill("node3")
    with own.cluster.connect() as db:
        db.table("t").put_many({"id": -id} for id in range(2, 50))
    wait_until(lambda: own.router("partitions_short_of_copies") == 6)
    assert own.router("nodes", state="down") == 1
    assert own.router("partitions_unavailable") == own.router("healthy") == 0
    assert own.total(NODES[:2], "replication_lag_entries", peer="node3") >= 6
    own.cluster.start("node3")
    wait_until(lambda: own.router("healthy"))
    wait_until(lambda: own.total(NODES, "replication_lag_entries") == 0)


def test_every_metric_in_the_rules_and_the_manual_exists(own):
    own.cluster.add()
    with own.cluster.connect() as db:
        plan = db.admin(admin.MakePlan("token"))
        db.admin(admin.SteerPlan(plan.id, "approve", rate=1000))  # Some exist only meanwhile.
    assert own.router("plans", state="running") == 1
    assert own.router("plan_bytes") == plan.forecast.moved_bytes > 0

    samples = own.samples("router1", "node1")
    (group,) = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        names = set(re.findall(r"shardkv_\w+", rule["expr"]))
        assert names
        assert names <= {sample.name for sample in samples}, rule["alert"]
        for statuses in re.findall(r'status=~"(.*?)"', rule["expr"]):
            assert set(statuses.split("|")) <= {sample.labels.get("status") for sample in samples}

    manual = (ROOT / "docs/monitoring.md").read_text().partition("## Metrics")[2]
    listed = re.findall(r"`(\w+)", "".join(re.findall(r"(?m)^\| (`[a-z].*?) \|", manual)))
    assert {f"shardkv_{name}".removesuffix("_total") for name in listed} == {
        family.name for family in own.families("router1", "node1") if "shardkv" in family.name
    }
