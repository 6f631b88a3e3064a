"""The tests share one cluster, and each leaves it healthy, with three nodes."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

import shardkv
from shardkv_proto.admin import GetPlan
from tests.compose.stack import PROJECT, Stack, run
from tests.dashboard.sites import Site
from tests.dynamodb.clients import client_of
from tests.waiting import wait_until

pytestmark = pytest.mark.compose

ROWS = [{"id": number, "text": f"row {number}"} for number in range(500)]


@pytest.fixture(scope="module")
def stack():
    stack = Stack()
    stack.down("--volumes")  # Whatever an interrupted run left.
    try:
        stack.compose("--profile", "grow", "build")
        stack.up()
        stack.shardkv("table", "create", "rows", "--hash", "id:int", "--partitions", "12")
        stack.shardkv("import", "rows", "-", stdin="\n".join(map(json.dumps, ROWS)))
        yield stack
    finally:
        print(stack.compose("logs", "--no-color", "--tail", "40"))  # Shown on a failure.
        stack.down("--volumes", "--rmi", "local")


def rows_in(output):
    return sorted(map(json.loads, output.splitlines()), key=lambda row: row["id"])


def addresses(stack):
    return {
        network["IPAddress"]
        for container in stack.containers().values()
        for network in container["NetworkSettings"]["Networks"].values()
    }


def test_two_routers_and_three_zones_on_zookeeper(stack):
    status = stack.status()
    assert status["healthy"]
    assert "zookeeper" in status["metadata"].lower()
    assert sorted(router["controller"] for router in status["routers"]) == [False, True]
    assert {(node["name"], node["zone"], node["state"]) for node in status["nodes"]} == {
        ("node1", "a", "up"),
        ("node2", "b", "up"),
        ("node3", "c", "up"),
    }


def test_the_command_works_on_the_host_where_no_node_has_an_address(stack):
    assert rows_in(stack.shardkv("scan", "rows")) == ROWS
    second = f"127.0.0.1:{stack.ports['router2']}"
    assert rows_in(stack.shardkv("get", "rows", "7", "--cluster", second)) == [ROWS[7]]


@pytest.mark.parametrize("service", ["router1", "node2"])
def test_the_command_works_inside_a_container(stack, service):
    assert rows_in(stack.compose("exec", "-T", service, "shardkv", "scan", "rows")) == ROWS


def test_nothing_runs_as_root(stack):
    containers = stack.containers()
    assert len(containers) == 8
    for container in containers.values():
        status = run("docker", "exec", container["Id"], "grep", "^Uid:", "/proc/1/status")
        assert set(status.split()[1:]) == {"10001"}


def test_only_routers_are_published_and_only_on_loopback(stack):
    published = {
        (service, binding["HostIp"], binding["HostPort"])
        for service, container in stack.containers().items()
        for bindings in container["NetworkSettings"]["Ports"].values()
        for binding in bindings or ()
    }
    ports = [*stack.ports.items(), *stack.dashboards.items(), *stack.dynamodb.items()]
    assert published == {(name, "127.0.0.1", port) for name, port in ports}
    for port in stack.dashboards.values():
        assert "shardkv_healthy" in Site(f"http://localhost:{port}").request("/metrics").text
        assert f"http://localhost:{port}" in stack.shardkv("status")


def test_both_routers_serve_the_dynamodb_api(stack):
    urls = {f"http://localhost:{port}" for port in stack.dynamodb.values()}
    assert {router["dynamodb"] for router in stack.status()["routers"]} == urls
    for url in urls:
        assert "rows" in client_of(url).list_tables()["TableNames"]


def test_a_crashed_node_is_restarted(stack):
    stack.compose("exec", "-d", "node3", "sh", "-c", "kill -KILL $(cat /data/lock)")
    wait_until(lambda: stack.containers()["node3"]["RestartCount"] == 1)
    stack.wait_healthy()
    assert rows_in(stack.shardkv("scan", "rows")) == ROWS


def test_down_and_up_keep_the_data_at_new_addresses(stack):
    before = addresses(stack)
    (network,) = json.loads(run("docker", "network", "inspect", f"{PROJECT}_default"))
    stack.down()
    subnet, placeholder = network["IPAM"]["Config"][0]["Subnet"], f"{PROJECT}_old_addresses"
    run("docker", "network", "create", "--subnet", subnet, placeholder)
    try:
        stack.up()
    finally:
        run("docker", "network", "rm", placeholder)

    assert addresses(stack).isdisjoint(before)
    assert rows_in(stack.shardkv("scan", "rows")) == ROWS
    stack.shardkv("put", "rows", "0", "text=row 0")
    assert json.loads(stack.shardkv("verify", "--json"))["ok"]


def write_until(over, table):
    """Returns the rows that it wrote, every one of them acknowledged."""
    rows = []
    while not over.wait(0.02):
        rows.insert(0, {"id": -1 - len(rows), "text": "written meanwhile"})
        table.put(rows[0], if_absent=True)
    return rows


def test_a_fourth_node_joins_serves_and_is_drained(stack):
    a_rebalance_outlives_a_killed_source_and_a_paused_target(stack)
    new_tables_use_the_fourth_node(stack)
    a_drained_node_stays_down_and_a_stopped_one_would_return_with_the_engine(stack)


def a_rebalance_outlives_a_killed_source_and_a_paused_target(stack):
    padded = [{"id": number, "text": f"row {number} " * 50} for number in range(3_000)]
    address, over = f"127.0.0.1:{stack.ports['router1']}", Event()
    with (
        shardkv.connect(address, route="router", timeout=90, token="", ca="") as db,
        ThreadPoolExecutor(1) as pool,
    ):
        table = db.create_table("moving", hash="id:int", partitions=8)
        table.put_many(padded)
        stack.grow()
        plan = json.loads(stack.shardkv("rebalance", "plan", "--json"))["id"]
        ids = {name: container["Id"] for name, container in stack.containers().items()}

        def copying():
            moves = db.admin(GetPlan(plan)).moves
            return [m for m in moves if (m.table, m.state) == ("moving", "copying")]

        writing = pool.submit(write_until, over, table)
        try:
            stack.shardkv("rebalance", "approve", str(plan), "--rate", "8kB/s")
            source = wait_until(copying)[0].source
            run("docker", "kill", ids[source])
            run("docker", "pause", ids["node4"])
            wait_until(lambda: "node4 is down" in db.admin(GetPlan(plan)).progress.blocked)
            assert copying()
            run("docker", "unpause", ids["node4"])
            stack.shardkv("rebalance", "throttle", str(plan), "20MB/s")
            wait_until(lambda: not copying())
            run("docker", "start", ids[source])
            stack.shardkv("rebalance", "wait", str(plan))
        finally:
            over.set()
        expected = writing.result() + padded
        stack.wait_healthy()
        assert sum("node4" in partition.in_sync for partition in table.partitions()) == 6
    assert rows_in(stack.shardkv("scan", "moving")) == expected
    assert rows_in(stack.shardkv("scan", "rows")) == ROWS
    assert json.loads(stack.shardkv("verify", "--json"))["ok"]


def new_tables_use_the_fourth_node(stack):
    stack.shardkv("table", "create", "wider", "--hash", "id:int", "--partitions", "8")
    partitions = json.loads(stack.shardkv("partitions", "wider", "--json"))
    assert {each["primary"] for each in partitions} == {"node1", "node2", "node3", "node4"}
    stack.shardkv("import", "wider", "-", stdin="\n".join(map(json.dumps, ROWS)))
    assert rows_in(stack.shardkv("scan", "wider")) == ROWS


def a_drained_node_stays_down_and_a_stopped_one_would_return_with_the_engine(stack):
    plan = json.loads(stack.shardkv("rebalance", "plan", "--drain", "node4", "--json"))
    stack.shardkv("rebalance", "approve", str(plan["id"]), "--wait")
    wait_until(lambda: stack.containers()["node4"]["State"]["Status"] == "exited")
    stack.compose("stop", "node1")
    drained, stopped = (stack.containers()[name] for name in ("node4", "node1"))
    assert (drained["State"]["ExitCode"], drained["RestartCount"]) == (0, 0)
    assert (stopped["State"]["ExitCode"], stopped["State"]["Status"]) == (143, "exited")
    assert "node node1 has stopped" in stack.compose("logs", "node1")
    stack.compose("rm", "--force", "node4")
    stack.up()
