"""Faults. Each is a generator that does its harm, yields how long that lasts, and undoes it."""

from copy import deepcopy

from shardkv_server.core.storage import sections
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


def crash_of(cluster, nodes, meanwhile=None):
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
    yield from crash_of(cluster, [_victim(cluster)])


def power_cut(cluster):
    cluster.world.mark("power cut")
    yield from crash_of(cluster, cluster.nodes)


def host_failure(cluster):
    host = _victim(cluster).host
    cluster.world.mark("host failure", host)
    yield from crash_of(cluster, [node for node in cluster.nodes if node.host == host])


def graceful_stop(cluster):
    node = _victim(cluster)
    if node.running:
        cluster.world.mark("graceful stop", node.name)
        node.stopping = True
        node.deliver(node.send_heartbeat)
        yield 0.2
        yield from crash_of(cluster, [node])


def pause(cluster):
    node, seconds = _victim(cluster), _duration(cluster.world)
    cluster.world.mark("pause", f"{node.name} for {seconds:.2f} s")
    node.pause(seconds)
    yield seconds


def cut(cluster, links):
    cluster.world.mark("cut", links)
    cluster.world.cuts.update(links)
    yield _duration(cluster.world)
    cluster.world.cuts.difference_update(links)


def one_way_cut(cluster):
    ends = [ROUTERS, *(node.name for node in cluster.nodes)]
    yield from cut(cluster, [tuple(cluster.world.random.sample(ends, 2))])


def isolation(cluster):
    """Clients still reach the node, and one of them hears of the map no sooner than it does."""
    random, node = cluster.world.random, _victim(cluster)
    if random.random() < 0.5:  # The controller then acts at once, while leases still run.
        node.drop_connection()
    victim = node.name
    peers = [peer.name for peer in cluster.nodes if peer is not node]
    others = random.choice([[ROUTERS], peers, [ROUTERS, *peers]])
    links = [link for other in others for link in ((victim, other), (other, victim))]
    yield from cut(cluster, [*links, (ROUTERS, random.choice(cluster.clients).name)])


def partial_isolation(cluster):
    """A primary is replaced, does not hear of it, and goes on writing to one follower."""
    random = cluster.world.random
    partition = random.choice(list(cluster.metadata.map.partitions.values()))
    node = cluster.by_id[partition.primary]
    node.drop_connection()
    followers = [id for id in partition.replicas if id != partition.primary]
    follower = cluster.by_id[random.choice(followers)]
    others = [ROUTERS, *(peer.name for peer in cluster.nodes if peer not in (node, follower))]
    links = [link for other in others for link in ((node.name, other), (other, node.name))]
    yield from cut(cluster, [*links, (ROUTERS, random.choice(cluster.clients).name)])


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


def failing_writes(cluster):
    node = _victim(cluster)
    cluster.world.mark("failing writes", node.name)
    node.disk_fails = True
    yield _duration(cluster.world)
    node.disk_fails = False


def stutter(nodes, seconds, stopped_s=2.0, running_s=0.2):
    for _ in range(round(seconds / (stopped_s + running_s))):
        for node in nodes:
            node.pause(stopped_s)
        yield stopped_s + running_s


def slow_node(cluster):
    node, random = _victim(cluster), cluster.world.random
    cluster.world.mark("slow node", node.name)
    yield from stutter([node], 8, random.choice([0.2, 2.0]), random.choice([0.02, 0.2]))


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
        yield from crash_of(cluster, [node], lambda node: node.wipe())


def damaged_record(cluster):
    node = _victim(cluster)
    keys = [
        key
        for key in node.disk.records
        if key[:1] in (sections.ROWS.prefix, sections.IDEMPOTENCY.prefix)
    ]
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
        yield from crash_of(cluster, [node], damage)


def _restart(cluster, node, meanwhile):
    """One node's disk changes while it is down: alone, or with all else, to return in any order."""
    world = cluster.world
    others = [n for n in cluster.nodes if n is not node] if world.chance(0.6) else []
    if others and world.chance(0.5):
        cluster.strike(_replace_controller(cluster))
    for other in others:
        cluster.strike(crash_of(cluster, [other]), delay_s=0)
    yield from crash_of(cluster, [node], meanwhile)


def old_directory(cluster):
    node = _victim(cluster)
    storage_id, snapshot = node.id, deepcopy((node.disk, node.log))

    def restore(node):
        node.disk, node.log = snapshot

    yield _duration(cluster.world)
    if node.running and node.id == storage_id and _may_forget(cluster, node):
        cluster.world.mark("old directory", node.name)
        yield from _restart(cluster, node, restore)


def damaged_tail(cluster):
    """The last batch fails its checksum, and so passes for one that a power cut tore."""
    node = _victim(cluster)
    if node.running and node.log.stored and _may_forget(cluster, node):
        cluster.world.mark("damaged tail", node.name)
        yield from _restart(cluster, node, lambda node: node.log.stored.popitem())


def _may_forget(cluster, node):
    """With only one other copy in sync, its crash would be the fault of a second machine."""
    partitions = [p for p in cluster.metadata.map.partitions.values() if node.id in p.in_sync]
    if all(len(p.in_sync) > 2 for p in partitions) and cluster.spend_a_disk():
        cluster.forgetful.add(node.id)
        return True
    return False


def hidden_records(cluster):
    """A page of the tree is lost while the node is down."""

    def hide(node):
        first = cluster.world.random.randrange(len(node.disk.records))
        del node.disk.records.keys()[first : first + cluster.world.random.randint(1, 8)]

    node = _victim(cluster)
    if node.running and node.disk.records and cluster.spend_a_disk():
        cluster.world.mark("hidden records", node.name)
        cluster.forgetful.add(node.id)
        yield from _restart(cluster, node, hide)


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
    cluster.strike(crash_of(cluster, [victim]) if victim else _replace_controller(cluster))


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
    host_failure,
    failing_writes,
    slow_node,
    old_directory,
    damaged_tail,
    hidden_records,
]
