"""Cluster time under clocks that jump, and that a check fails without each of its safeguards."""

from collections import Counter

import pytest
from msgspec.structs import replace

from shardkv_proto.cluster.clock import SteadyClock
from shardkv_router.controller.members.clock import ClusterClock
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.requests import admission
from tests.simulation import faults
from tests.simulation.clocks import (
    YEAR_MS,
    ClockSimulation,
    StepSimulation,
    controller_leap,
    node_leap,
    reboot_of_everything,
    restart_of_everything,
)
from tests.simulation.control import SimulatedController
from tests.simulation.scripts import play
from tests.simulation.world import SimulationFailure

SEEDS_A_TEST = 6
SEEDS_MAX = 60
KINDS = {"clocks": ClockSimulation, "steps": StepSimulation}


def run_seeds(kind, first):
    marks = Counter()
    for seed in range(first, first + SEEDS_A_TEST):
        try:
            marks += KINDS[kind](seed).run()
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation {kind} {seed}")
            raise
    return marks


def test_one_wrong_clock_changes_nothing():
    marks = run_seeds("clocks", 0)
    assert marks["clock jump"] and marks["row expired"]
    assert not marks["time was stepped"]


def test_steps_of_years_break_no_promise():
    marks = run_seeds("steps", 0)
    assert marks["time was stepped"] and marks["row found expired"]


@pytest.mark.parametrize("is_new", [False, True])
def test_a_leap_of_the_only_node_that_is_up_moves_nobodys_time(is_new):
    def script(stage):
        cluster, world = stage.cluster, stage.world
        yield 1
        bad, *others = cluster.nodes
        for node in cluster.nodes:
            node.crash(noticed=True)
        bad.clock.leap(YEAR_MS / 1000)
        world.clock_errors_ms[bad.host] += YEAR_MS
        if is_new:
            cluster.controller.crash()
            SimulatedController(cluster)
        for node in (bad, *others):
            cluster.reboots = int(node is not bad)
            node.start()
            yield 7
            assert node.core.clock.time_ms() < others[0].clock.wall_ms() + 5_000
        assert (yield from stage.put("written"))

    play(script)


@pytest.mark.soak
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", range(SEEDS_A_TEST, 1_000, SEEDS_A_TEST))
def test_many_more_seeds(kind, first):
    assert run_seeds(kind, first)["write: Outcome"]


def nodes_go_by_their_own_clocks(patch):
    patch(NodeClock, "time_ms", lambda self: self.clock.wall_ms())


def one_host_may_step(patch):
    patch(ClusterClock, "_agreed_skews", lambda self: sorted(self._skews(), key=abs)[-1:])


def a_new_controller_starts_afresh(patch):
    read = SteadyClock.reading
    patch(SteadyClock, "reading", lambda *given: replace(read(*given), is_counting=False))


def a_restarted_node_recalls_nothing(patch):
    patch(NodeClock, "recall", lambda self, boot: None)


def a_start_may_lie_before_the_last_known_time(patch):
    patch(ClusterClock, "_recalled", lambda self: [])


def a_start_waits_for_no_majority(patch):
    patch(ClusterClock, "_is_majority", lambda self, votes: bool(votes))


def a_controller_trusts_its_own_count(patch):
    patch(ClusterClock, "_ask_again", lambda self: None)


def a_node_trusts_its_own_count(patch):
    patch(NodeClock, "trusted_ms", lambda self: self.now_ms() if self.is_told else 0)


def untold_nodes_take_writes(patch):
    refusal = admission.id_refusal

    def refuse_only_if_told(records, now_ms, *rest):
        return refusal(records, now_ms, *rest) if now_ms else None

    patch(admission, "id_refusal", refuse_only_if_told)


def untold_nodes_go_by_their_own_clocks(patch):
    time_ms = NodeClock.time_ms
    patch(NodeClock, "time_ms", lambda self: time_ms(self) or self.clock.wall_ms())


def steps_move_request_ids(patch):
    patch(NodeClock, "request_ms", NodeClock.time_ms)


@pytest.mark.parametrize(
    ("mistake", "kind", "hosts", "others"),
    [
        (nodes_go_by_their_own_clocks, "clocks", "each", []),
        (one_host_may_step, "clocks", "one", []),
        (a_new_controller_starts_afresh, "clocks", "one", [faults.controller_change]),
        (a_restarted_node_recalls_nothing, "clocks", "one", [restart_of_everything]),
        (a_start_may_lie_before_the_last_known_time, "clocks", "two", [reboot_of_everything]),
        (a_start_waits_for_no_majority, "clocks", "two", [reboot_of_everything]),
        (a_controller_trusts_its_own_count, "clocks", "each", [controller_leap]),
        (a_node_trusts_its_own_count, "clocks", "each", [node_leap]),
        (untold_nodes_take_writes, "clocks", "two", [reboot_of_everything]),
        (untold_nodes_go_by_their_own_clocks, "clocks", "two", [reboot_of_everything]),
        (steps_move_request_ids, "steps", "each", []),
    ],
)
def test_a_check_fails_without_the_safeguard(mistake, kind, hosts, others, monkeypatch):
    mistake(monkeypatch.setattr)
    with pytest.raises(SimulationFailure, match=r"its time|their time"):
        for seed in range(SEEDS_MAX):
            KINDS[kind](seed, others, hosts).run()
    monkeypatch.undo()
    KINDS[kind](seed, others, hosts).run()  # The mistake was the cause.
