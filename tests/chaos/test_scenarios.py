"""One failure at a time, on a cluster that each test leaves mended for the next."""

import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle

import pytest

from shardkv import OutcomeUnknown, Unavailable
from shardkv_deploy.chaos.failover import SteadyWrites, keys_by_partition
from shardkv_deploy.chaos.faults import cut_from_cluster, frozen, killed, stopped
from shardkv_deploy.chaos.network import CLIENTS
from shardkv_deploy.chaos.probes import Probe, read_map
from shardkv_deploy.chaos.runner import ROUTES
from shardkv_deploy.chaos.testbed import open_testbed
from tests.deadlines import giving_up, hurried
from tests.waiting import wait_until

OUTLASTS_TIMEOUTS_SECONDS = 5  # Leases, and the silence after which a node is taken for dead.
BURN = "import time\nend = time.monotonic() + {seconds}\nwhile time.monotonic() < end: pass"


@pytest.fixture(scope="module")
def shared_bed(ensemble):
    with open_testbed(zookeeper=ensemble.hosts) as bed:
        yield bed


@pytest.fixture
def bed(shared_bed):
    for name in shared_bed.cluster.names():  # In case the last test failed half-way.
        shared_bed.cluster.thaw(name)
        shared_bed.cluster.start(name)
    shared_bed.frozen.clear()
    settle(shared_bed)
    return shared_bed


@pytest.fixture
def table(bed, name):
    with bed.connect() as db:
        table = db.create_table(name, hash="key:int", partitions=6)
        table.put_many({"key": key, "value": 0} for key in keys_by_partition(bed, table))
        yield table
        db.drop_table(name)


def settle(bed):
    """Wait until every copy is in sync, and every partition is led by its preferred primary."""
    bed.cluster.wait_healthy()
    wait_until(lambda: all(p.primary == p.replicas[0] for p in bed.map().partitions.values()))
    bed.cluster.wait_healthy()


def epochs(bed):
    return {partition.id: partition.epoch for partition in bed.map().partitions.values()}


def a_key_and_its_primary(bed, table):
    key, partition = next(iter(keys_by_partition(bed, table).items()))
    return key, bed.map().nodes[partition.primary]


def write_by_every_route(stack, bed, table):
    """Clients with the default timeout. Any error of theirs fails the test."""
    keys = list(keys_by_partition(bed, table))
    clients = [stack.enter_context(bed.connect(route)) for route in ROUTES]
    return [stack.enter_context(SteadyWrites(db.table(table.name), keys)) for db in clients]


def go_on(writers):
    for writer in writers:
        writer.wait_for_a_round()


def reader_at(node, table, key):
    """It has connected already, so that under a cut it is the node that gives no answer."""
    probe = Probe(node)

    def answer():
        with suppress(Unavailable):
            return probe.read(table, key)
        return None

    wait_until(answer)
    return answer


@pytest.mark.parametrize("failure", [killed, frozen, cut_from_cluster])
def test_a_failed_primary_costs_no_error_and_answers_nothing_stale(bed, table, failure):
    key, primary = a_key_and_its_primary(bed, table)
    answer = reader_at(primary, table, key)
    with ExitStack() as fault:
        with ExitStack() as stack:
            writers = write_by_every_route(stack, bed, table)
            fault.enter_context(failure(bed, primary.name))
            go_on(writers)
        version = table.put({"key": key, "value": -1})
        assert table.locate(key).primary != primary.name
        if failure is cut_from_cluster:
            # It can be reached, and for all it knows it is still the primary.
            own = read_map(primary.address).layout(table.record.layout)
            assert own.at(table.schema.position([key])).primary == primary.id
            assert answer() is None
    first_answer = wait_until(answer)
    assert (first_answer.value, first_answer.version) == (-1, version)


def test_a_woken_primary_that_hears_no_news_answers_nothing(bed, table):
    key, primary = a_key_and_its_primary(bed, table)
    answer = reader_at(primary, table, key)
    with cut_from_cluster(bed, primary.name):
        with frozen(bed, primary.name):
            table.put({"key": key, "value": 1})
        assert answer() is None
        assert read_map(primary.address).revision < bed.map().revision


def test_the_client_retries_an_add_whose_reply_died_with_the_primary(bed, table):
    key, primary = a_key_and_its_primary(bed, table)
    with (
        bed.connect(timeout=30) as db,
        bed.cluster.connect(route="router") as observer,
        ThreadPoolExecutor(1) as pool,
    ):
        ours, theirs = db.table(table.name), observer.table(table.name)
        ours.get(key)
        with bed.network.cut([primary.name], [CLIENTS], one_way=True):
            with bed.network.cut(bed.cluster.names(), [CLIENTS], one_way=True):
                adding = pool.submit(ours.update, key, add={"value": 1})
                applied = wait_until(lambda: (row := theirs.get(key))["value"] and row)
                bed.cluster.kill(primary.name)
                assert not adding.done()
            assert (adding.result()["value"], adding.result().version) == (1, applied.version)
        bed.cluster.start(primary.name)
        assert ours.get(key)["value"] == 1


def test_the_caller_resends_an_add_whose_reply_died_with_the_primary(bed, table):
    key, primary = a_key_and_its_primary(bed, table)
    with bed.connect() as db:
        hasty = db.table(table.name)
        hasty.get(key)
        silence = bed.network.cut(bed.cluster.names(), [CLIENTS], one_way=True)
        with silence, hurried(db, 1), pytest.raises(OutcomeUnknown) as lost:
            hasty.update(key, add={"value": 1})
    applied = wait_until(lambda: (row := table.get(key))["value"] and row)
    with killed(bed, primary.name):
        again = table.update(key, add={"value": 1}, request_id=lost.value.request_id)
        assert (again["value"], again.version) == (1, applied.version)
        assert table.get(key)["value"] == 1


def test_a_new_controller_replaces_a_primary_that_died_under_a_frozen_one(bed, table):
    key, primary = a_key_and_its_primary(bed, table)
    old = bed.controller()
    with bed.connect(timeout=30) as db:
        patient = db.table(table.name)
        with frozen(bed, old), killed(bed, primary.name):
            version = patient.put({"key": key, "value": 1})
            successor = bed.controller()
        settle(bed)
        assert old != successor == bed.controller()
        assert patient.get(key).version == version


def test_a_rolling_restart_shows_no_error(bed, table):
    with ExitStack() as stack:
        writers = write_by_every_route(stack, bed, table)
        for name in bed.cluster.names():
            with stopped(bed, name):
                go_on(writers)
            bed.cluster.wait_healthy()
            go_on(writers)


def test_a_returning_node_catches_up_and_leads_again(bed, table):
    before = [(p.primary, sorted(p.in_sync)) for p in table.partitions()]
    assert Counter(primary for primary, _ in before) == {"node1": 2, "node2": 2, "node3": 2}
    with killed(bed, "node2"):
        table.put_many({"key": key, "value": key} for key in range(2000))
        assert all("node2" not in p.in_sync for p in table.partitions())
    wait_until(lambda: [(p.primary, sorted(p.in_sync)) for p in table.partitions()] == before)
    assert [row["value"] for row in table.get_many(range(2000))] == list(range(2000))
    with bed.connect() as db:
        verification = db.verify(table.name)
    assert (verification.ok, verification.copies, verification.rows) == (True, 18, 2000)


@contextmanager
def no_routers(bed, ensemble):
    with killed(bed, *bed.cluster.names("router")):
        yield ["direct", "any"]


@contextmanager
def no_zookeeper(bed, ensemble):
    for member in range(3):
        ensemble.kill(member)
    try:
        yield ROUTES
    finally:
        for member in range(3):
            ensemble.start(member)


@pytest.mark.parametrize("outage", [no_routers, no_zookeeper])
def test_partitions_go_on_serving_without_a_controller(bed, table, ensemble, outage):
    keys, before = list(keys_by_partition(bed, table)), epochs(bed)
    with ExitStack() as stack:
        tables = {r: stack.enter_context(bed.connect(r)).table(table.name) for r in ROUTES}
        with outage(bed, ensemble) as routes:
            end = time.monotonic() + OUTLASTS_TIMEOUTS_SECONDS
            for value, route in enumerate(cycle(routes)):
                tables[route].put_many({"key": key, "value": value} for key in keys)
                assert {row["value"] for row in tables[route].get_many(keys)} == {value}
                if time.monotonic() > end:
                    break
    bed.cluster.wait_healthy()
    assert epochs(bed) == before


def test_without_a_primary_only_stale_reads_are_served(bed, table):
    key, primary = a_key_and_its_primary(bed, table)
    other = next(name for name in bed.cluster.names("node") if name != primary.name)
    with bed.connect() as db:
        assert db.verify(table.name).ok  # So every copy has the row.
    with killed(bed, primary.name, other):
        wait_until(lambda: sum(node.state == "down" for node in bed.map().nodes.values()) == 2)
        for route in ROUTES:
            with bed.connect(route) as db:
                refusing = db.table(table.name)
                assert refusing.get(key, stale=True)["value"] == 0
                with giving_up(refusals=15):
                    with pytest.raises(Unavailable):
                        refusing.put({"key": key, "value": 1})
                    with pytest.raises(Unavailable):
                        refusing.get(key)
    bed.cluster.wait_healthy()
    assert table.get(key)["value"] == 0


def test_a_busy_machine_causes_no_failover(bed, table):
    before = bed.map().partitions
    command = [sys.executable, "-c", BURN.format(seconds=OUTLASTS_TIMEOUTS_SECONDS)]
    with ExitStack() as stack:
        writers = write_by_every_route(stack, bed, table)
        for _ in range(2 * os.cpu_count()):
            stack.enter_context(subprocess.Popen(command))
        go_on(writers)
    assert bed.map().partitions == before  # Epochs and in-sync sets alike.
