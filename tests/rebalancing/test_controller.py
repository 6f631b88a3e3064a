"""The controller's core, with scripted nodes: what is proposed, refused and guarded against."""

from concurrent.futures import Future

import pytest

from shardkv_proto import admin
from shardkv_proto.errors import ConditionFailed, InvalidRequest, Unavailable
from shardkv_router.controller import WRITE_BYTES_MAX, Controller, Settings
from shardkv_router.controller.plans.registry import PLANS_KEPT_MAX
from tests.rebalancing.scripted import RANGED, Cluster

SETTINGS = Settings()


@pytest.fixture
def grown():
    cluster = Cluster()
    cluster.attach("d")
    cluster.poll()
    return cluster


def test_a_join_is_proposed_once_and_nothing_moves(grown):
    before = grown.partitions()
    grown.poll(after_s=2 * SETTINGS.approve_after_s)
    assert grown.plans() == [("proposed", "d has joined")]
    assert grown.partitions() == before
    assert [(plan.id, plan.moves) for plan in grown.status().plans] == [(1, 9)]


def test_a_plan_shares_stale_reads_among_the_copies():
    cluster = Cluster()
    hot = cluster.partitions()[0].id
    cluster.usage = lambda p: {"bytes": 1_000, "stale_reads_per_s": 300.0 * (p.id == hot)}
    cluster.poll()
    plan = cluster.plan(by="load")
    assert ([node.before.load for node in plan.forecast.nodes], plan.work) == ([300] * 3, "")


def test_every_waiting_proposal_is_named(grown):
    second = grown.plan(by="load")
    assert [plan.id for plan in grown.status().plans] == [second.id, 1]
    grown.steer(second, "cancel")
    assert [plan.id for plan in grown.status().plans] == [1]


def test_a_plan_warns_of_what_cannot_be_undone_until_it_ends():
    cluster = Cluster("abcd")
    assert (cluster.plan().work, cluster.plan().warnings) == ("", [])
    drain = cluster.plan(drain=("d",))
    assert drain.work.endswith("d leaves for good")
    assert [warning.partition(":")[0] for warning in drain.warnings] == [
        "d will leave the cluster for good"
    ]
    assert cluster.steer(drain, "cancel").warnings == []
    fewer, more = (cluster.execute(admin.AlterTable("t", n, f"to{n}")) for n in (2, 4))
    assert (len(fewer.warnings), more.warnings) == (2, [])
    assert fewer.warnings[0] == "t will keep 2 copies of each row, and not 3"
    rekey = cluster.execute(admin.RekeyTable("t", RANGED.parse(range="email:str"), "rekey"))
    assert (rekey.table, drain.table) == ("t", None)
    assert "old key" in rekey.warnings[0]


def test_a_cancelled_proposal_is_not_made_again(grown):
    grown.execute(admin.SteerPlan(1, "cancel"))
    grown.poll(after_s=60)
    assert grown.plans() == [("cancelled", "d has joined")]


def test_the_rate_is_shared_and_a_learner_is_no_ailment(grown):
    plan = grown.steer(grown.plan(), "approve", rate=8_000, who="ada")
    assert (plan.approved_by, grown.rates()) == ("ada", [8_000] * 4)
    assert grown.status().healthy
    assert grown.steer(plan, "approve", who="bob").approved_by == "ada"
    grown.steer(plan, "throttle", rate=4_000)
    assert grown.rates() == [4_000] * 4
    grown.steer(plan, "pause")
    assert grown.rates() == [0] * 4
    with pytest.raises(ConditionFailed, match="one at a time"):
        grown.plan()
    grown.steer(plan, "cancel")
    assert {frozenset(p.replicas) for p in grown.partitions()} == {frozenset("abc")}


def test_a_node_is_sent_fewer_copies_at_once_if_they_are_large(grown):
    grown.steer(grown.plan(), "approve", rate=1_500)
    assert grown.rates() == [1_500] * 2


def test_a_dead_target_blocks_its_moves_until_it_returns(grown):
    plan = grown.steer(grown.plan(), "approve")
    grown.close("d")
    grown.serve()
    assert grown.execute(admin.GetPlan(plan.id)).progress.blocked == ["d is down"]
    grown.elect()
    for id in "abcd":
        grown.attach(id)
    grown.serve()
    assert grown.execute(admin.GetPlan(plan.id)).state == "done"


def test_a_plan_outlives_a_short_outage_but_not_another_plan(grown):
    first, second = grown.plan(), grown.plan()
    grown.close("a")
    grown.poll(after_s=5)
    assert grown.steer(first, "approve").state == "running"
    grown.serve()
    with pytest.raises(ConditionFailed, match=r"stale: partition \d+ of t is on .*, not a, b, c"):
        grown.steer(second, "approve")


def test_a_dead_node_is_replaced_only_after_the_grace_period():
    cluster = Cluster("abcd")
    cluster.close("d")
    cluster.poll(after_s=SETTINGS.dead_after_s - 5)
    assert cluster.plans() == []
    cluster.poll(after_s=10)
    assert cluster.plans() == [("proposed", "d has stayed down")]
    assert "rebalance approve 1" in next(p.advice for p in cluster.status().problems if p.table)
    cluster.attach("d")
    with pytest.raises(ConditionFailed, match="stale: d is back"):
        cluster.execute(admin.SteerPlan(1, "approve"))


def test_a_partition_with_no_copy_left_holds_no_plan_up():
    cluster = Cluster(partitions=3, replicas=1)
    cluster.create("kept", token="1")
    cluster.close("c")
    cluster.attach("c2", name="c")
    cluster.poll()
    cluster.execute(admin.SteerPlan(1, "approve"))
    cluster.serve()
    assert cluster.plans() == [("done", "c came back without its data")]
    assert [(p.table, p.cause) for p in cluster.status().problems] == [("t", "every copy is lost")]


def test_low_disk_and_uneven_growth_are_proposed():
    cluster = Cluster("abcd")
    cluster.free = {"a": 1_000}
    cluster.poll()
    assert cluster.plans() == [("proposed", "a is low on disk")]
    cluster = Cluster("abcdef", partitions=24)
    cluster.usage = lambda p: {"bytes": 10**8 if "a" in p.replicas else 10**6}
    cluster.poll()
    assert cluster.plans() == [("proposed", "growth has left the nodes uneven")]


def test_the_auto_policy_waits_and_does_nothing_in_a_storm(grown):
    grown.execute(admin.SetPolicy("auto"))
    grown.poll(after_s=SETTINGS.approve_after_s - 5)
    grown.close("a")
    grown.close("b")
    grown.poll(after_s=20)
    assert grown.plans() == [("proposed", "d has joined")]
    grown.attach("a")
    grown.poll()
    assert grown.execute(admin.GetPlan(1)).approved_by == "the auto policy"


def test_a_drain_takes_account_of_new_tables():
    cluster = Cluster("abcd")
    plan = cluster.plan(drain=("d",))
    cluster.create("before", token="1")
    with pytest.raises(ConditionFailed, match="d has new copies of table before"):
        cluster.steer(plan, "approve")
    cluster.steer(cluster.plan(drain=("d",)), "approve")
    cluster.create("during", token="2")
    cluster.serve()
    cluster.poll()
    assert cluster.states()["d"] == "retired"
    assert not any("d" in p.replicas for p in cluster.map.partitions.values())


def test_a_large_plan_is_staged_and_the_history_is_bounded():
    cluster = Cluster(partitions=4_000)
    cluster.attach("d")
    cluster.settle()
    begun = len(cluster.writes)
    plan = cluster.plan()
    sizes = [sum(map(len, write.changes.values())) for write in cluster.writes[begun:]]
    assert len(sizes) > 1 and max(sizes) < WRITE_BYTES_MAX
    cluster.elect()
    assert cluster.execute(admin.GetPlan(plan.id)).moves == plan.moves
    cluster.execute(admin.DropTable(cluster.map.table("t").id))
    for _ in range(PLANS_KEPT_MAX + 5):
        cluster.plan()
    assert len(cluster.plans()) == PLANS_KEPT_MAX
    assert not any(key.startswith("steps-") for key in cluster.records)


def test_a_seal_is_lifted_when_it_is_slow_or_its_controller_is_gone():
    cluster = Cluster(schema=RANGED)
    command = admin.SplitPartition("t", RANGED.prefix([5]))
    ticket = cluster.core.submit(command)
    cluster.run(0.5)
    assert cluster.partitions()[0].sealed
    cluster.run(1)
    assert not cluster.partitions()[0].sealed
    assert isinstance(cluster.answers[ticket], Unavailable)
    cluster.run(1)
    cluster.core.submit(command)
    cluster.settle()
    assert cluster.partitions()[0].sealed
    cluster.elect()
    assert [p.sealed for p in cluster.partitions()] == [False]


def test_only_a_well_partition_of_a_dynamic_table_is_split():
    assert isinstance(Cluster().split(5), InvalidRequest)
    cluster = Cluster(schema=RANGED)
    cluster.close("c")
    assert "c is down" in str(cluster.split(5))


def test_a_planned_merge_outlives_a_split_of_a_part_that_is_ready():
    cluster = Cluster("abcd", schema=RANGED, split_at=(RANGED.prefix([10]),))
    with pytest.raises(ConditionFailed, match="different nodes"):
        cluster.execute(admin.MergePartition("t", cluster.partitions()[0].id, "token"))
    cluster.execute(admin.SteerPlan(1, "approve"))
    cluster.execute(admin.SteerPlan(1, "pause"))
    cluster.split(5)
    cluster.execute(admin.SteerPlan(1, "resume"))
    cluster.serve()
    assert cluster.execute(admin.GetPlan(1)).state == "done"
    assert [p.start for p in cluster.partitions()] == [b"", RANGED.prefix([5])]


def test_sustained_load_splits_and_only_such_splits_merge_again():
    cluster = Cluster(schema=RANGED)
    cluster.split(0)
    cluster.usage = lambda p: {"bytes": 1_000, "reads_per_s": 5_000 if p.start else 0}
    assert cluster.poll() == []
    (question,) = cluster.poll(after_s=11)
    cluster.core.take_boundary(question, RANGED.prefix([5]))
    cluster.serve()
    assert sorted(p.primary for p in cluster.partitions()) == ["a", "b", "c"]

    cluster.usage = lambda p: {"bytes": 1_000}
    for seconds, partitions in [(0, 3), (SETTINGS.merge_after_s - 5, 3), (10, 2), (0, 2), (60, 2)]:
        cluster.poll(after_s=seconds)
        cluster.serve()
        assert len(cluster.partitions()) == partitions
    assert cluster.partitions()[1].start == RANGED.prefix([0])


class Designer:
    """Designs plans only when told to."""

    def __init__(self, cluster):
        self.jobs, cluster.answers = [], {}
        cluster.core = Controller(cluster.revision, cluster.records, cluster.now, None, self.submit)
        for id in list(cluster.streams):
            cluster.attach(id)
        cluster.settle()

    def submit(self, work):
        self.jobs.append((work, Future()))
        return self.jobs[-1][1]

    def finish(self):
        ((work, future),), self.jobs = self.jobs, []
        try:
            future.set_result(work())
        except InvalidRequest as error:
            future.set_exception(error)


def test_failover_goes_on_while_a_plan_is_designed():
    cluster = Cluster("abcd")
    designer = Designer(cluster)
    commands = [admin.MakePlan("1", drain=("d",)), admin.MakePlan("2", drain=("c", "d"))]
    first, second = map(cluster.core.submit, commands)
    cluster.settle()
    cluster.close("a")
    cluster.attach("e")
    cluster.poll()
    assert "a" not in {p.primary for p in cluster.partitions()}
    assert cluster.answers == {}

    designer.finish()
    cluster.settle()
    with pytest.raises(ConditionFailed, match="stale: e has joined"):
        cluster.steer(cluster.answers[first], "approve")
    designer.finish()
    cluster.settle()
    assert cluster.answers[second].drain == ["c", "d"]


def test_a_refusal_reaches_whoever_asked_for_the_plan():
    cluster = Cluster()
    designer = Designer(cluster)
    ticket = cluster.core.submit(admin.MakePlan("1", drain=("a",)))
    cluster.settle()
    designer.finish()
    cluster.settle()
    assert "needs 3 nodes" in str(cluster.answers[ticket])


@pytest.mark.parametrize("fate", ["dead", "wiped"])
def test_no_split_holds_up_the_repair_of_a_proportional_table(fate):
    cluster = Cluster(partitions_per_node=2)
    cluster.close("c")
    if fate == "wiped":
        cluster.attach("c2", name="c")
    cluster.attach("d")
    cluster.run(SETTINGS.dead_after_s + 1)
    plan = cluster.steer(cluster.plan(), "approve")
    cluster.serve()
    assert cluster.execute(admin.GetPlan(plan.id)).state == "done"
    assert all(len(p.in_sync) == 3 and "c" not in p.replicas for p in cluster.partitions())


def test_the_auto_policy_approves_nothing_that_a_merge_is_about_to_upset():
    cluster = Cluster(schema=RANGED, split_at=tuple(RANGED.prefix([key]) for key in range(1, 8)))
    cluster.execute(admin.SetPolicy("auto"))
    cluster.attach("d")
    cluster.poll()
    cluster.run(SETTINGS.approve_after_s + 1)
    moved = cluster.execute(admin.GetPlan(1)).moves[0].partition
    cluster.core.submit(admin.MergePartition("t", min(moved, cluster.partitions()[-2].id), "token"))
    cluster.settle()
    cluster.poll()
    cluster.serve()
    assert cluster.plans()[0] == ("stale", "d has joined")


def test_an_approval_waits_for_a_merge_and_is_refused_if_that_upset_the_plan():
    cluster = Cluster(schema=RANGED, split_at=tuple(RANGED.prefix([key]) for key in range(1, 8)))
    cluster.attach("d")
    cluster.poll()
    moved = cluster.execute(admin.GetPlan(1)).moves[0].partition
    cluster.core.submit(admin.MergePartition("t", min(moved, cluster.partitions()[-2].id), "token"))
    cluster.settle()
    approval = cluster.core.submit(admin.SteerPlan(1, "approve"))
    cluster.settle()
    assert sum(bool(p.sealed) for p in cluster.partitions()) == 2
    assert approval not in cluster.answers
    assert (cluster.plans(), cluster.rates()) == ([("proposed", "d has joined")], [])
    cluster.serve()
    assert len(cluster.partitions()) == 7
    assert isinstance(cluster.answers[approval], ConditionFailed)
    assert cluster.plans()[0] == ("stale", "d has joined")


def test_a_cancelled_change_of_copies_is_followed_by_a_proposal_to_restore_them():
    cluster = Cluster(partitions=40)
    plan = cluster.execute(admin.AlterTable("t", 1, "token"))
    cluster.core.submit(admin.SteerPlan(plan.id, "approve"))
    while all(len(p.replicas) == 3 for p in cluster.partitions()):
        cluster.step()
    cluster.steer(plan, "cancel")
    cluster.poll()
    assert cluster.plans()[1] == ("proposed", "table t has the wrong number of copies")
    cluster.execute(admin.SteerPlan(2, "approve"))
    cluster.serve()
    assert {(p.copies, len(p.in_sync)) for p in cluster.partitions()} == {(3, 3)}


def test_a_change_of_copies_is_stale_once_it_leaves_partitions_out():
    cluster = Cluster()
    same, fewer = (cluster.execute(admin.AlterTable("t", n, f"to {n}")) for n in (3, 2))
    cluster.steer(fewer, "approve")
    cluster.serve()
    with pytest.raises(ConditionFailed, match="stale: table t has partitions that the plan does"):
        cluster.steer(same, "approve")
