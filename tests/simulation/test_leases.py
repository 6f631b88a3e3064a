"""A lease rests on no one machine's clock of elapsed time."""

import pytest

from shardkv_server.core.replication.follower import Follower
from shardkv_server.core.replication.lease import Grant
from shardkv_server.core.requests.reads import Reads
from tests.simulation.clients import SimulatedClient
from tests.simulation.control import ROUTERS
from tests.simulation.scripts import Stage, play
from tests.simulation.world import SimulationFailure


def reader_left_behind(stage):
    """A client that goes on asking the primary of now."""
    client = SimulatedClient(stage.cluster, "reader")
    client.take_map(stage.client.map.revision, stage.client.map.encoded)
    client.skew_ms = stage.nodes[0].core.clock.request_ms() - client.clock_ms()
    stage.world.cuts.add((ROUTERS, "reader"))
    reader = Stage(stage.cluster, client)
    client.timeout_s = 0.3
    return reader


def cut_off(stage, node):
    others = [ROUTERS, *(other.name for other in stage.cluster.nodes)]
    node.drop_connection()
    stage.world.cuts.update(
        link for each in others for link in ((node.name, each), (each, node.name))
    )


def the_primarys_clock_stands_still(stage):
    yield from stage.settle()
    yield from stage.put("old")
    primary, reader = stage.nodes[0], reader_left_behind(stage)
    cut_off(stage, primary)
    primary.pause(1)
    yield from stage.put("new")
    primary.clock.leap(-0.95)
    yield from stage.until(lambda: not primary.is_paused, "the end of the pause")
    yield from reader.expect("new", or_silence=True)
    stage.world.cuts.clear()


def its_successors_clock_races(stage):
    yield from stage.settle()
    yield from stage.put("old")
    primary, reader = stage.nodes[0], reader_left_behind(stage)
    cut_off(stage, primary)
    yield from stage.until(lambda: stage.partition.primary != primary.id, "a failover")
    stage.nodes[0].clock.leap(1)
    yield from stage.put("new")
    yield from reader.expect("new", or_silence=True)
    stage.world.cuts.clear()


def callers_clocks_are_ignored(patch):
    patch(Reads, "hear_time", lambda self, caller_ms: None)


def backups_answer_before_their_leases_end(patch):
    advance = Follower.advance

    def advance_unbound(self):
        grant, self._grant = self._grant, Grant()
        request = advance(self)
        self._grant = grant
        return request

    patch(Follower, "advance", advance_unbound)


@pytest.mark.parametrize(
    ("story", "breakage"),
    [
        (the_primarys_clock_stands_still, callers_clocks_are_ignored),
        (its_successors_clock_races, backups_answer_before_their_leases_end),
    ],
    ids=lambda each: each.__name__,
)
def test_no_old_row_is_read_unless_the_safeguard_is_off(story, breakage, monkeypatch):
    play(story)
    breakage(monkeypatch.setattr)
    with pytest.raises(SimulationFailure, match="should hold 'new'"):
        play(story)
