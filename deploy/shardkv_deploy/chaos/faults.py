"""The faults, and a seeded schedule of them.

A fault is a context manager: entering breaks something and says what, and leaving mends it. Any
two may overlap, but for those of a bad machine.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from random import Random
from typing import TypeAlias

from shardkv_deploy.chaos.bad_machine import damaged_page, old_directory, slow_node
from shardkv_deploy.chaos.network import CLIENTS
from shardkv_deploy.chaos.testbed import ZOOKEEPER, Testbed
from shardkv_deploy.processes import STOP_SECONDS
from shardkv_proto.errors import Error, InvalidRequest

Fault: TypeAlias = Callable[[Testbed, Random], AbstractContextManager[str]]
Action: TypeAlias = Callable[..., AbstractContextManager[None]]  # Takes a testbed and names.
Target: TypeAlias = Callable[[Testbed, Random], list[str]]

CALM_SECONDS = (1.0, 2.5)
BRIEF_SECONDS = (0.2, 2.5)  # Over before a silent process is taken for dead.
LONG_SECONDS = (4.0, 7.0)  # Mostly past that, and past the end of a ZooKeeper session.
BRIEF_SHARE = 0.3
OVERLAP_SHARE = 0.35


@contextmanager
def killed(bed: Testbed, *names: str) -> Iterator[None]:
    bed.cluster.kill(*names)
    yield
    bed.cluster.start(*names)


@contextmanager
def stopped(bed: Testbed, *names: str) -> Iterator[None]:
    deadline = time.monotonic() + STOP_SECONDS  # When the launcher kills what lingers.
    bed.cluster.stop(*names)
    if time.monotonic() > deadline:
        raise Error(f"{', '.join(names)} did not exit within {STOP_SECONDS} s of SIGTERM")
    yield
    bed.cluster.start(*names)


@contextmanager
def frozen(bed: Testbed, *names: str) -> Iterator[None]:
    for name in names:
        bed.cluster.freeze(name)
        bed.frozen.add(name)
    yield
    for name in names:
        bed.cluster.thaw(name)
        bed.frozen.discard(name)


def cut_from_cluster(bed: Testbed, *names: str) -> AbstractContextManager[None]:
    """Clients still get through, which tempts the process to answer from what it last knew."""
    return bed.network.cut(names, [*bed.cluster.names(), ZOOKEEPER])


def muted(bed: Testbed, *names: str) -> AbstractContextManager[None]:
    return bed.network.cut(names, [*bed.cluster.names(), ZOOKEEPER, CLIENTS], one_way=True)


def cut_from_all(bed: Testbed, *names: str) -> AbstractContextManager[None]:
    return bed.network.cut(names, [*bed.cluster.names(), ZOOKEEPER, CLIENTS])


def cut_from_clients(bed: Testbed, *names: str) -> AbstractContextManager[None]:
    return bed.network.cut(names, [CLIENTS])


def cut_from_zookeeper(bed: Testbed, *names: str) -> AbstractContextManager[None]:
    return bed.network.cut(names, [ZOOKEEPER])


def cut_apart(bed: Testbed, *names: str) -> AbstractContextManager[None]:
    return bed.network.cut(names, names)


def _one_of(names: list[str], random: Random) -> list[str]:
    return [random.choice(names)] if names else []


def _primary(bed: Testbed, random: Random) -> list[str]:
    return _one_of(bed.primaries(), random)


def _controller(bed: Testbed, random: Random) -> list[str]:
    name = bed.controller()
    return [name] if name and name in bed.awake() else []


def _any(bed: Testbed, random: Random) -> list[str]:
    return _one_of(bed.awake(), random)


def _link(bed: Testbed, random: Random) -> list[str]:
    primary = _primary(bed, random)
    other = _one_of([name for name in bed.awake() if name not in primary], random)
    return primary + other if primary and other else []


def _nodes(bed: Testbed, random: Random) -> list[str]:
    return bed.awake("node")


def _routers(bed: Testbed, random: Random) -> list[str]:
    return bed.awake("router")


def _fault(action: Action, target: Target) -> Fault:
    @contextmanager
    def fault(bed: Testbed, random: Random) -> Iterator[str]:
        names = target(bed, random)  # Empty if another fault has already taken them.
        with action(bed, *names):
            yield ", ".join(names)

    return fault


ALONE: dict[str, Fault] = {
    "old-directory": old_directory,
    "damaged-page": damaged_page,
    "slow-node": slow_node,
}

FAULTS: dict[str, Fault] = {
    "kill-primary": _fault(killed, _primary),
    "kill-controller": _fault(killed, _controller),
    "kill-any": _fault(killed, _any),
    "kill-nodes": _fault(killed, _nodes),
    "kill-routers": _fault(killed, _routers),
    "freeze-primary": _fault(frozen, _primary),
    "freeze-controller": _fault(frozen, _controller),
    "freeze-any": _fault(frozen, _any),
    "stop-primary": _fault(stopped, _primary),
    "stop-controller": _fault(stopped, _controller),
    "cut-primary": _fault(cut_from_cluster, _primary),
    "cut-controller": _fault(cut_from_cluster, _controller),
    "cut-any": _fault(cut_from_all, _any),
    "cut-replies": _fault(muted, _primary),
    "cut-link": _fault(cut_apart, _link),
    "cut-clients": _fault(cut_from_clients, _any),
    "cut-zookeeper": _fault(cut_from_zookeeper, _routers),
    **ALONE,
}


def select(words: Sequence[str], *, zookeeper: bool) -> dict[str, Fault]:
    """The faults that these words name, whole or by either half. No words name them all."""
    usable = {name: FAULTS[name] for name in FAULTS if zookeeper or name != "cut-zookeeper"}
    chosen = {} if words else usable
    for word in words:
        named = {name: usable[name] for name in usable if word in (name, *name.split("-"))}
        if not named:
            hint = " without --zookeeper" if ZOOKEEPER in word and not zookeeper else ""
            raise InvalidRequest(f"there is no fault {word!r}{hint}; there are {', '.join(usable)}")
        chosen |= named
    return chosen


@dataclass(frozen=True)
class Planned:
    fault: str
    start: float
    end: float
    seed: int  # For its choice of victim.


def schedule(seed: int, seconds: float, faults: Sequence[str]) -> list[Planned]:
    """Faults come as from a shuffled deck, so each has a turn before any has two."""
    random = Random(seed)
    deck: list[str] = []
    plan: list[Planned] = []

    def add(start: float, *, joining: str = "") -> None:
        if not deck:
            deck.extend(random.sample(sorted(faults), len(faults)))
        if joining and (joining in ALONE or deck[-1] in ALONE):
            return
        length = random.uniform(*(BRIEF_SECONDS if random.random() < BRIEF_SHARE else LONG_SECONDS))
        plan.append(
            Planned(deck.pop(), start, min(start + length, seconds), random.getrandbits(32))
        )

    now = 0.0
    while (now := now + random.uniform(*CALM_SECONDS)) < seconds - BRIEF_SECONDS[0]:
        add(now)
        if random.random() < OVERLAP_SHARE:
            add(random.uniform(now, plan[-1].end), joining=plan[-1].fault)
        now = max(planned.end for planned in plan[-2:])
    return plan
