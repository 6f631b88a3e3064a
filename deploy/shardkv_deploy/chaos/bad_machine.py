"""Faults of one machine's disk or speed.

The guarantees cover one bad machine at a time. So each of these begins in a healthy cluster, has it
to itself, and ends only when the cluster has noticed it and healed.
"""

import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from random import Random

from shardkv_deploy.chaos.pages import flip_a_bit
from shardkv_deploy.chaos.testbed import Testbed
from shardkv_proto.errors import Error
from shardkv_proto.records import Node
from shardkv_router.controller.members.slowness import PAUSE_MAX_S

PATIENCE_SECONDS = 60.0
POLL_SECONDS = 0.2
RESTART_ALL_SHARE = 0.5
RECENT_SHARE = 0.3  # Of old directories, which then need not be behind the controller's record.
FLIPS_MAX = 3  # One may hit what is no longer needed, such as rows that have moved away.
MENDS_MAX = 4  # A node replaces its whole file at the third time that a copy is damaged.
CRASHES_MAX = 2  # After which a node sets its data file aside.
STUTTERS = [(2.0, 0.2), (0.5, 0.05)]  # Seconds stopped, and seconds running.

# What a node logs on finding each.
_OLD = r"the node's directory is older|the copy of partition \d+ is old"
_DAMAGED = r"the copy of partition \d+ is out|records that it can make anew|the data file is beyond"


@contextmanager
def old_directory(bed: Testbed, random: Random) -> Iterator[str]:
    """A snapshot is taken of a running node's disk, and later the node returns to it."""
    cluster = bed.cluster
    cluster.wait_healthy()
    name = random.choice(bed.primaries())
    directory, snapshot = cluster.data_dir(name), cluster.directory / "snapshot"
    cluster.freeze(name)
    _wait(lambda: bed.has_stopped(name), f"{name} did not freeze")
    shutil.copytree(directory, snapshot)
    cluster.thaw(name)
    positions = {_record(bed, name).synced}
    yield name

    def is_recorded_as_further() -> bool:
        positions.add(_record(bed, name).synced)
        return len(positions) > 2  # The second may still date from before the snapshot.

    is_recent, restarts_all = random.random() < RECENT_SHARE, random.random() < RESTART_ALL_SHARE
    if not is_recent:
        _wait(is_recorded_as_further, f"the controller did not record how far {name} has got")
    names = random.sample(cluster.names(), len(cluster.names())) if restarts_all else [name]
    cluster.wait_healthy()
    before, logged = _record(bed, name), _watch_log(bed, name, _OLD)
    cluster.kill(*names)
    shutil.rmtree(directory)
    snapshot.rename(directory)
    bed.note(f"{name} is back at its snapshot; starting {', then '.join(names)}")
    for each in names:
        cluster.start(each)
    _wait(lambda: _has_returned(bed, before), f"{name} did not return")
    if not is_recent:
        _wait(logged, f"{name} did not notice that its directory is old")
    cluster.wait_healthy()
    if words := logged():
        bed.note(f"{name} noticed: {words}")
    else:
        bed.note(f"{name} caught up from the others' logs, since its snapshot was recent")


@contextmanager
def damaged_page(bed: Testbed, random: Random) -> Iterator[str]:
    cluster = bed.cluster
    cluster.wait_healthy()
    name = random.choice(bed.primaries())
    logged = _watch_log(bed, name, _DAMAGED)
    before = _record(bed, name)
    cluster.kill(name)
    yield name
    for _ in range(FLIPS_MAX):
        cluster.kill(name)
        where = flip_a_bit(cluster.data_dir(name) / "data" / "data.mdb", random)
        bed.note(f"{name} has a flip of {where}")
        _supervise(bed, before)
        if words := logged():
            bed.note(f"{name} noticed: {words}")
            _await_sound_file(bed, name)
            return
        bed.note(f"{name} scrubbed its data, and found nothing wrong")
        before = _record(bed, name)
    raise Error(f"{name} noticed none of {FLIPS_MAX} damaged pages")


def _await_sound_file(bed: Testbed, name: str) -> None:
    """Deleting a record from a damaged page can spoil its neighbours, which are found later."""
    with bed.connect() as db:
        for _ in range(MENDS_MAX):
            before = _record(bed, name)
            if not (found := [each for each in db.verify().findings if each.node == name]):
                return
            bed.note(f"{name} has more damage: {found[0].problem}")
            if not bed.cluster.pid(name):
                _supervise(bed, before)
            bed.cluster.wait_healthy()
    raise Error(f"{name} still has damage after {MENDS_MAX} repairs")


def _supervise(bed: Testbed, before: Node) -> None:
    """Start a node, and again if LMDB crashes it, until it has scrubbed its data and caught up."""
    cluster, name = bed.cluster, before.name

    def is_over() -> bool:
        return not cluster.pid(name) or _has_returned(bed, before)

    for _ in range(CRASHES_MAX + 1):
        try:
            cluster.start(name)
            _wait(is_over, f"{name} did not return")
            cluster.wait_healthy()
        except Error:
            if cluster.pid(name):
                raise
        if cluster.pid(name):
            return
        bed.note(f"{name} crashed")
        before = _record(bed, name)
    raise Error(f"{name} crashes at every start")


@contextmanager
def slow_node(bed: Testbed, random: Random) -> Iterator[str]:
    """It runs for a small part of the time, but is never silent for long enough to seem dead."""
    cluster, over = bed.cluster, threading.Event()
    cluster.wait_healthy()
    # Each time, the same node would be left out for twice as long.
    name = min(random.sample(bed.primaries(), len(bed.primaries())), key=bed.slowed.count)
    bed.slowed.append(name)
    stopped_s, running_s = random.choice(STUTTERS)

    def stutter() -> None:
        with suppress(Error):  # The run was interrupted, and the cluster is gone.
            while not over.wait(running_s):
                cluster.freeze(name)
                over.wait(stopped_s)
                cluster.thaw(name)

    def is_dropped() -> bool:
        node, partitions = _record(bed, name), bed.map().partitions.values()
        return node.slow and not any(node.id in each.in_sync for each in partitions)

    thread, began = threading.Thread(target=stutter, daemon=True), time.monotonic()
    thread.start()
    try:
        yield f"{name}, which runs for {running_s:g} s in every {stopped_s + running_s:g}"
        _wait(is_dropped, f"{name} was not dropped for being slow")
        bed.note(f"{name} was found slow and dropped within {time.monotonic() - began:.0f} s")
    finally:
        over.set()
        thread.join()
    seconds = PAUSE_MAX_S + PATIENCE_SECONDS
    _wait(lambda: not _record(bed, name).slow, f"{name} was not taken back", seconds)
    cluster.wait_healthy()


def _record(bed: Testbed, name: str) -> Node:
    return next(node for node in bed.map().nodes.values() if node.name == name)


def _has_returned(bed: Testbed, before: Node) -> bool:
    node = _record(bed, before.name)
    return node.incarnation != before.incarnation and node.state == "up" and not node.unscrubbed


def _watch_log(bed: Testbed, name: str, opening: str) -> Callable[[], str]:
    """Returns a function that gives the first sentence from now on that opens so, if any."""
    path = bed.cluster.log_path(name)
    start = path.stat().st_size

    def logged() -> str:
        text = path.read_bytes()[start:].decode(errors="replace")
        found = re.search(rf'((?:{opening}).*?)(?:\. |"}}$|$)', text, re.MULTILINE)
        return found[1] if found else ""

    return logged


def _wait(condition: Callable[[], object], failure: str, seconds: float = PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Error(f"{failure} within {seconds:g} s")
        time.sleep(POLL_SECONDS)
