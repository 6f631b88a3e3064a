"""Faults. Each is a generator that does its harm, yields how long that lasts, and undoes it."""

from shardkv_server.core.storage import keyspace
from tests.simulation.control import ROUTERS, SimulatedController
from tests.simulation.invariants import STEPS


def _duration(world):
    """Around a lease, around the failure detectors' patience, or well below both."""
    return world.random.uniform(*world.random.choice([(0, 0.1), (0.1, 0.8), (2.5, 5)]))


def _victim(cluster):
    """Half of the time a primary."""
    random = cluster.world.random
    partition = random.choice(list(cluster.metadata.map.partitions.values()))
    return (
        cluster.by_id[partition.primary] if random.random() < 0.5 else random.choice(cluster.nodes)
    )


def _crash(cluster, nodes, meanwhile=None):
    nodes = [node for node in nodes if node.running]
    for node in nodes:
        cluster.world.mark("crash", node.name)
        node.crash(noticed=cluster.world.chance(0.6))
        if meanwhile:
            meanwhile(node)
    yield _duration(cluster.world)
    for node in nodes:
        if not node.running:
            node.start()


def crash(cluster):
    yield from _crash(cluster, [_victim(cluster)])


def power_cut(cluster):
    cluster.world.mark("power cut")
    yield from _crash(cluster, cluster.nodes)


def graceful_stop(cluster):
    node = _victim(cluster)
    if node.running:
        cluster.world.mark("graceful stop", node.name)
        node.stopping = True
        node.deliver(node.send_heartbeat)
        yield 0.2
        yield from _crash(cluster, [node])


def pause(cluster):
    node, seconds = _victim(cluster), _duration(cluster.world)
    cluster.world.mark("pause", f"{node.name} for {seconds:.2f} s")
    node.pause(seconds)
    yield seconds


def _cut(cluster, links):
    cluster.world.mark("cut", links)
    cluster.world.cuts.update(links)
    yield _duration(cluster.world)
    cluster.world.cuts.difference_update(links)


def one_way_cut(cluster):
    ends = [ROUTERS, *(node.name for node in cluster.nodes)]
    yield from _cut(cluster, [tuple(cluster.world.random.sample(ends, 2))])


def isolation(cluster):
    """Clients still reach the node, and one of them hears of the map no sooner than it does."""
    random, node = cluster.world.random, _victim(cluster)
    if random.random() < 0.5:  # The controller then acts at once, while leases still run.
        node.drop_connection()
    victim = node.name
    peers = [peer.name for peer in cluster.nodes if peer is not node]
    others = random.choice([[ROUTERS], peers, [ROUTERS, *peers]])
    links = [link for other in others for link in ((victim, other), (other, victim))]
    yield from _cut(cluster, [*links, (ROUTERS, random.choice(cluster.clients).name)])


def bad_network(cluster):
    world = cluster.world
    world.mark("bad network")
    world.loss, world.repeats, world.stragglers = (world.random.uniform(0, 0.25) for _ in range(3))
    yield _duration(world)
    world.loss = world.repeats = world.stragglers = 0.0


def slow_disk(cluster):
    node = _victim(cluster)
    cluster.world.mark("slow disk", node.name)
    node.sync_s = 0.3
    yield _duration(cluster.world)
    node.sync_s = 0.002


def wrong_clock(cluster):
    world = cluster.world
    world.mark("wrong clock")
    owner = world.random.choice([_victim(cluster).clock, world.random.choice(cluster.clients)])
    owner.skew_ms = world.random.randint(-600_000, 600_000)
    yield _duration(world)
    owner.skew_ms = 0


def controller_change(cluster):
    """The old controller runs on for a while, or sleeps and then does."""
    world, old = cluster.world, cluster.controller
    world.mark("controller change")
    old.pause(world.random.choice([0, 1]) * _duration(world))
    yield _duration(world) / 2
    SimulatedController(cluster)
    yield _duration(world)
    old.crash()


def doubtful_metadata(cluster):
    cluster.metadata.doubt = 0.4
    yield _duration(cluster.world)
    cluster.metadata.doubt = 0.0


def wiped_disk(cluster):
    node = _victim(cluster)
    if node.running and cluster.spend_a_disk():
        cluster.world.mark("wiped disk", node.name)
        yield from _crash(cluster, [node], lambda node: node.wipe())


def damaged_record(cluster):
    node = _victim(cluster)
    keys = [key for key in node.disk.records if key[:1] in (keyspace.ROWS, keyspace.RESULTS)]
    if keys and cluster.spend_a_disk():
        cluster.world.mark("damaged record", node.name)
        node.disk.damaged.update(cluster.world.random.choices(keys, k=5))
    yield 0


def damaged_log(cluster):
    def damage(node):
        node.log.stored[cluster.world.random.choice(list(node.log.stored))] = None

    node = _victim(cluster)
    if node.running and node.log.stored and cluster.spend_a_disk():
        cluster.world.mark("damaged log", node.name)
        yield from _crash(cluster, [node], damage)


def ambush(cluster):
    """Lie in wait for one step of a move or a split, and then crash someone who takes part."""
    world, wanted = cluster.world, cluster.world.random.choice(STEPS)

    def spring(step, partition):
        if step == wanted:
            cluster.ambush = None
            world.mark(f"crash at the step: {step}")
            strike_at(cluster, partition)

    return spring


def strike_at(cluster, partition):
    """Crash one of its replicas, or the controller."""
    victims = [cluster.by_id[node] for node in (partition.primary, *partition.replicas)]
    victim = cluster.world.random.choice([None, *victims])
    cluster.strike(_crash(cluster, [victim]) if victim else _replace_controller(cluster))


def _replace_controller(cluster):
    cluster.world.mark("controller crash")
    cluster.controller.crash()
    yield _duration(cluster.world) / 2
    SimulatedController(cluster)


FAULTS = [
    crash,
    power_cut,
    graceful_stop,
    pause,
    one_way_cut,
    isolation,
    bad_network,
    slow_disk,
    wrong_clock,
    controller_change,
    doubtful_metadata,
    wiped_disk,
    damaged_record,
    damaged_log,
]
