"""Kill each party at each step of a move, a merge and a split, while clients work.

A step is held open by keeping the controller's next write from ZooKeeper, and where the nodes
should not have heard of it yet, by keeping the map from them.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, pairwise, product
from random import Random

import pytest

from shardkv import ConditionFailed
from shardkv_deploy.chaos.runner import ROUTES
from shardkv_deploy.chaos.testbed import open_testbed
from shardkv_deploy.chaos.workloads import Caller, Registers
from shardkv_proto import admin
from shardkv_proto.cluster.plans import RATE_DEFAULT, RATE_MIN
from shardkv_proto.encoding.keys import END
from tests.rebalancing.turnstile import Turnstile
from tests.waiting import wait_until

WIDTH = 1_000_000  # The keys of one partition.
FIRST_ROW = 1_000  # Within a partition. Registers lie below it.
PATIENCE_SECONDS = 60

MOVE_STEPS = ["approved", "copying", "caught-up", "in-sync", "handed-over", "left", "merging"]
MOVE_CASES = list(
    product(MOVE_STEPS, ["source", "target", "primary", "controller"], ["resume", "cancel"])
)
SPLIT_CASES = list(
    product(["asked", "sealing", "sealed", "replaced"], ["primary", "follower", "controller"])
)
QUICK = {
    ("copying", "primary", "resume"),
    ("caught-up", "target", "cancel"),
    ("in-sync", "source", "resume"),
    ("handed-over", "controller", "resume"),
    ("left", "target", "resume"),
    ("sealed", "controller"),
    ("replaced", "primary"),
}


def cases(all):
    return [pytest.param(*case, marks=() if case in QUICK else pytest.mark.soak) for case in all]


@pytest.fixture(scope="module")
def turnstile(zookeeper):
    with Turnstile(zookeeper.hosts) as turnstile:
        yield turnstile


@pytest.fixture(scope="module")
def bed(turnstile):
    with open_testbed(nodes=4, zookeeper=turnstile.hosts) as bed:
        yield bed


@pytest.fixture
def scene(bed, turnstile, name):
    with bed.connect(timeout=PATIENCE_SECONDS) as db:
        try:
            yield Scene(bed, turnstile, db, name)
        finally:
            turnstile.open()
            bed.cluster.start(*bed.cluster.names())
            for plan in db.status().plans:
                with suppress(ConditionFailed):
                    db.admin(admin.SteerPlan(plan.id, "cancel"))
            db.drop_table(name)
            bed.cluster.wait_healthy()


class RegistersWithin(Registers):
    def __init__(self, db, name, first_key):
        super().__init__(db, name)
        self._keys = [first_key + key for key in self._keys]

    def create_table(self, db):
        return db.table(self.name)


class Scene:
    def __init__(self, bed, turnstile, db, name):
        self.bed, self.turnstile, self.db = bed, turnstile, db
        boundaries = [number * WIDTH for number in range(1, 8)]
        self.table = db.create_table(name, range="key:int", split_at=boundaries)
        self.rows = {}
        self.registers = None
        self.faults = ExitStack()

    def partitions(self):
        map = self.bed.map()
        return map.partitions_of(map.table(self.table.name))

    def holder(self, key):
        layout = self.bed.map().layout(self.table.record.layout)
        return layout.at(self.table.schema.position([key]))

    def name(self, node):
        return self.bed.map().nodes[node].name

    def fill(self, first_key, count):
        rows = {first_key + FIRST_ROW + n: f"row {n} " * 30 for n in range(count)}
        self.table.put_many({"key": key, "text": text} for key, text in rows.items())
        self.rows |= rows

    @contextmanager
    def working(self, first_key):
        """On each route, callers fight over registers and add new rows, in one partition."""
        self.registers = RegistersWithin(self.db, self.table.name, first_key)
        over, new_keys = threading.Event(), count(first_key + WIDTH // 2)

        def work(route):
            with self.bed.connect(route, timeout=PATIENCE_SECONDS) as db:
                caller = Caller(route, db, db.table(self.table.name), Random(route))
                while not over.wait(0.01):
                    self.registers.step(caller)
                    key = next(new_keys)
                    caller.table.put({"key": key, "text": route}, if_absent=True)
                    self.rows[key] = route

        with ThreadPoolExecutor() as pool:
            self.workers = [pool.submit(work, route) for route in ROUTES]
            try:
                self.await_answers()
                with self.faults:
                    yield
                self.await_answers()
            finally:
                over.set()
                self.turnstile.open()
        for worker in self.workers:
            worker.result()

    def await_answers(self):
        history, since = self.registers.history, len(self.registers.history)
        wait_until(
            lambda: (
                {entry.caller for entry in history[since:]} >= set(ROUTES)
                or any(worker.done() for worker in self.workers)
            )
        )

    def stop_at(self, stops):
        self.turnstile.stop_at(lambda p: p.layout == self.table.record.layout and stops(p))

    def keep_map_from_nodes(self):
        names = self.bed.cluster.names
        self.faults.enter_context(
            self.bed.network.cut(names("router"), names("node"), one_way=True)
        )

    @contextmanager
    def killed(self, victim):
        """Ends the held step, and waits until the cluster has noticed the death."""
        bed, was_controller = self.bed, victim == self.bed.controller()
        bed.cluster.kill(victim)
        self.turnstile.open(losing=was_controller)
        self.faults.close()
        if was_controller:
            wait_until(lambda: bed.controller() not in (victim, None))
        else:
            wait_until(
                lambda: (victim, "down") in [(n.name, n.state) for n in bed.map().nodes.values()]
            )
        self.await_answers()
        yield
        bed.cluster.start(victim)

    def check(self):
        self.bed.cluster.wait_healthy()
        partitions = self.partitions()
        assert [p.start for p in partitions] == [b"", *(p.end for p in partitions[:-1])]
        assert partitions[-1].end == END
        ours = [p for p in self.bed.map().partitions.values() if p.layout == partitions[0].layout]
        assert len(ours) == len(partitions)
        for partition in partitions:
            assert len(partition.replicas) == len(partition.in_sync) >= 3
            assert not partition.sealed and not partition.copy_rates

        assert list(self.registers.check()) == []
        assert {e.outcome for e in self.registers.history if e.caller in ROUTES} == {"ok"}
        rows = [(row["key"], row["text"]) for row in self.table.scan() if "text" in row]
        assert rows == sorted(self.rows.items())
        verification = self.db.verify()  # Compares the copies, and looks for orphan rows.
        assert verification.findings == []
        assert verification.copies == sum(len(p.replicas) for p in partitions)
        for name in self.bed.cluster.names():
            assert "Traceback" not in self.bed.cluster.log_path(name).read_text()


def plan_one_move(scene, *, source_leads):
    """To merge neighbours that lie apart, a plan moves a copy of the smaller one."""
    numbered = list(enumerate(scene.partitions()))
    (number, small), (other, large) = next(
        (one, two)
        for pair in pairwise(numbered)
        for one, two in (pair, pair[::-1])
        if set(one[1].replicas) != set(two[1].replicas)
        and (one[1].primary not in two[1].replicas) == source_leads
    )
    scene.fill(number * WIDTH, 200)
    scene.fill(other * WIDTH, 600)
    left = small if number < other else large
    with pytest.raises(ConditionFailed, match="lie on different nodes") as refusal:
        scene.db.admin(admin.MergePartition(scene.table.name, left.id, scene.table.name))
    (source,) = set(small.replicas) - set(large.replicas)
    (target,) = set(large.replicas) - set(small.replicas)
    return int(str(refusal.value).split()[-1]), number * WIDTH, source, target


def reach_move_step(scene, step, plan, key, source, target, pool):
    before = scene.holder(key)
    next_write = {
        "approved": lambda p: target in p.replicas,
        "copying": lambda p: target in p.in_sync,
        "caught-up": lambda p: target in p.in_sync,
        "in-sync": lambda p: p.primary != before.primary or source not in p.replicas,
        "handed-over": lambda p: source not in p.replicas,
        "left": lambda p: source not in p.replicas,
        "merging": lambda p: bool(p.parents),
    }[step]
    scene.stop_at(lambda p: p.start <= before.start < p.end and next_write(p))
    rate = RATE_MIN if step == "copying" else RATE_DEFAULT
    pool.submit(scene.db.admin, admin.SteerPlan(plan, "approve", rate=rate))
    if step == "copying":
        wait_until(lambda: scene.db.admin(admin.GetPlan(plan)).progress.copied_bytes)
    else:
        scene.turnstile.wait()
    if step == "left":  # The source still has its rows, and does not know that it has left.
        scene.keep_map_from_nodes()
        scene.stop_at(lambda p: p.sealed)
        scene.turnstile.wait()

    now, reached = scene.holder(key), MOVE_STEPS[: MOVE_STEPS.index(step) + 1]
    assert (target in now.replicas) == ("copying" in reached)
    assert (target in now.in_sync) == ("in-sync" in reached)
    assert (now.primary != before.primary) == (
        "handed-over" in reached and before.primary == source
    )
    assert (source not in now.replicas) == ("left" in reached)
    assert now.sealed == ("merging" in reached)


@pytest.mark.parametrize(("step", "role", "ending"), cases(MOVE_CASES))
def test_a_move(scene, step, role, ending):
    source_leads = role != "primary" or step == "handed-over"
    plan, key, source, target = plan_one_move(scene, source_leads=source_leads)
    before = set(scene.holder(key).replicas)

    def steer(action, **options):
        with suppress(ConditionFailed):  # It may be done already, which the end will show.
            scene.db.admin(admin.SteerPlan(plan, action, **options))

    def state():
        return scene.db.admin(admin.GetPlan(plan)).state

    with ThreadPoolExecutor() as pool, scene.working(key):
        reach_move_step(scene, step, plan, key, source, target, pool)
        node = {"source": source, "target": target, "primary": scene.holder(key).primary}.get(role)
        with scene.killed(scene.name(node) if node else scene.bed.controller()):
            steer("cancel" if ending == "cancel" else "pause")
        if ending == "resume":
            steer("throttle", rate=RATE_DEFAULT)
            steer("resume")
            wait_until(lambda: state() == "done")

    after = set(scene.holder(key).replicas)
    if state() == "done":
        # It can outrun a cancel, but no merge begins while one of its replicas is dead.
        assert ending == "resume" or role in ("source", "controller") or step in ("left", "merging")
        assert (after, len(scene.partitions())) == (before ^ {source, target}, 7)
    else:
        assert (state(), ending) == ("cancelled", "cancel")
        assert after in (before, before ^ {source, target})
    scene.check()


@pytest.mark.parametrize(("step", "role"), cases(SPLIT_CASES))
def test_a_split(scene, step, role):
    scene.fill(0, 200)
    parent, boundary = scene.holder(0), scene.table.schema.position([3])  # Amid the registers.
    with ThreadPoolExecutor() as pool, scene.working(0):
        scene.stop_at(lambda p: p.sealed if step in ("asked", "sealing") else bool(p.parents))
        splitting = pool.submit(scene.db.admin, admin.SplitPartition(scene.table.name, boundary))
        scene.turnstile.wait()
        if step in ("sealing", "replaced"):  # Written, but no node has heard of it.
            scene.keep_map_from_nodes()
            scene.stop_at(lambda p: p.id == parent.id and not p.sealed)  # Nor is the seal lifted.
            wait_until(lambda: scene.holder(0).sealed == (step == "sealing"))
        now = scene.holder(3)
        assert (now.sealed, now.id != parent.id) == (step.startswith("seal"), step == "replaced")

        # After the split, the follower to kill is the one that is to lead the upper half.
        follower = now.primary if now.primary != parent.primary else parent.replicas[1]
        node = {"primary": parent.primary, "follower": follower}.get(role)
        with scene.killed(scene.name(node) if node else scene.bed.controller()):
            pass
        halves = splitting.result().partitions
    assert halves == [scene.holder(2).id, scene.holder(3).id]
    assert len(scene.partitions()) == 9
    scene.check()
