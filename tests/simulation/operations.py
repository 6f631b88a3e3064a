"""What an operator does. Like faults, each is a generator that yields how long to sleep."""

from shardkv_proto import admin
from shardkv_proto.cluster.plans import PlanInfo
from shardkv_proto.errors import Error
from tests.simulation.nodes import SimulatedNode

NODES_MAX = 5
RATES = [1_000, 4_000, 1_000_000]


def ask(cluster, command):
    """The answer, an error, or None if the controller was too slow."""
    answers = []
    cluster.controller.submit(command, answers.append)
    for _ in range(30):
        yield 0.05
        if answers:
            return answers[0]
    return None


def token(cluster):
    return str(cluster.world.random.random())


def run_plan(cluster, command):
    """Approve it, and then perhaps interfere."""
    world = cluster.world
    plan = yield from ask(cluster, command)
    if not isinstance(plan, PlanInfo):
        return
    yield world.random.choice([0, 0, 0.5])
    actions = world.random.choice([[], [], ["cancel"], ["pause", "resume"], ["pause", "cancel"]])
    for action in ["approve", *actions, "throttle"]:
        order = admin.SteerPlan(plan.id, action, rate=world.random.choice(RATES))
        answer = yield from ask(cluster, order)
        if isinstance(answer, PlanInfo):
            world.mark(f"plan: {action}", plan.id)
        yield world.random.uniform(0, 0.6)


def rebalance(cluster):
    """Also what refills a wiped disk."""
    by = cluster.world.random.choice(["size", "load"])
    yield from run_plan(cluster, admin.MakePlan(token(cluster), by=by))


def join(cluster):
    if len(cluster.nodes) < NODES_MAX:
        node = SimulatedNode(cluster, "abcde"[len(cluster.nodes)])
        cluster.nodes.append(node)
        cluster.world.mark("join", node.name)
        node.start()
        yield 0.1
    yield from rebalance(cluster)


def drain(cluster):
    name = cluster.world.random.choice(cluster.nodes).name
    yield from run_plan(cluster, admin.MakePlan(token(cluster), drain=(name,)))


def alter(cluster):
    copies = cluster.world.random.choice([2, 3, 4, 4])
    yield from run_plan(cluster, admin.AlterTable("t", copies, token(cluster)))


def split(cluster):
    position = cluster.table.schema.prefix([cluster.world.random.randrange(100)])
    yield from ask(cluster, admin.SplitPartition("t", position))


def merge(cluster):
    partition = cluster.world.random.choice(cluster.metadata.map.partitions_of(cluster.table))
    answer = yield from ask(cluster, admin.MergePartition("t", partition.id, token(cluster)))
    if isinstance(answer, Error) and "different nodes" in str(answer):
        yield from ask(cluster, admin.SteerPlan(int(str(answer).split()[-1]), "approve"))


def see_plans_through(cluster):
    """On a healed cluster: end with no plan under way, and approve a refill if one is needed."""
    while True:
        plans = yield from ask(cluster, admin.ListPlans())
        if not isinstance(plans, list):
            continue
        cluster_map = cluster.metadata.map
        replicas = {node for p in cluster_map.partitions.values() for node in p.replicas}
        is_short = any(cluster.by_id[node].id != node for node in replicas)
        under_way = [plan for plan in plans if plan.state in ("running", "paused")]
        refills = [p for p in plans if p.state == "proposed" and "without its data" in p.reason]
        if under_way:
            yield from ask(cluster, admin.SteerPlan(under_way[0].id, "resume", rate=RATES[-1]))
        elif is_short and refills:
            cluster.world.mark("refill")
            yield from ask(cluster, admin.SteerPlan(refills[-1].id, "approve"))
        elif is_short and any(plan.state == "cancelled" for plan in plans):
            yield from ask(cluster, admin.MakePlan(token(cluster)))  # It is not proposed again.
        elif not is_short:
            return plans
        yield 0.2


OPERATIONS = [rebalance, join, drain, alter, split, merge]
