"""The simulator's workload of indexes, and that it notices when a safeguard is taken away."""

from collections import Counter

import pytest

from shardkv_server.core.features import global_index
from shardkv_server.core.features.global_index.watermarks import Watermarks
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.outbox.queue import Outbox
from shardkv_server.core.partition.rows import Rows
from shardkv_server.core.partition.uncommitted import Uncommitted
from shardkv_server.core.replication.copy import Copy
from tests.simulation import faults
from tests.simulation.indexes import IndexSimulation
from tests.simulation.operations import OPERATIONS
from tests.simulation.world import SimulationFailure

SEEDS_A_TEST = 20
SEEDS_MAX = 200


def run_seed(seed):
    try:
        return IndexSimulation(seed).run()
    except Exception as error:
        error.add_note(f"replay it with: python -m tests.simulation indexes {seed}")
        raise


def test_indexes_stay_right_under_faults():
    """As many seeds as it takes to meet every hard case."""
    unmet = [
        "build failed",
        "change of primary",
        "copied afresh",
        "index dropped",
        "index merged",
        "index split",
        "query: async",
        "query: elements",
        "query: global",
        "query: local",
        "query: nested",
        "repair",
        "step: moved",
        "wrong type refused",
    ]
    for seed in range(SEEDS_MAX):
        marks = run_seed(seed)
        if not (unmet := [case for case in unmet if not marks[case]]):
            break
    assert unmet == []


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, 4_000, SEEDS_A_TEST))
def test_indexes_stay_right_for_many_more_seeds(first):
    marks = sum(map(run_seed, range(first, first + SEEDS_A_TEST)), Counter())
    assert marks["query: global"] > 0


def writes_do_not_wait_for_the_index(patch):
    patch(Outbox, "wait", lambda self, updates, writer: writer.done(True))


def a_new_primary_forgets_the_outbox(patch):
    patch(Copy, "items", lambda self, section: iter(()))


def a_build_reads_only_committed_rows(patch):
    """It reads a row that is being deleted, and then gives it an entry."""
    patch(Uncommitted, "rows_between", lambda self, start, end: {})


def late_updates_are_accepted(patch):
    patch(global_index, "version_of", lambda stored: 0)


def the_watermark_ignores_the_outbox(patch):
    patch(Leader, "watermark", lambda self, index: self.copy.progress.version)


def updates_below_the_watermark_are_accepted(patch):
    apply = global_index.GlobalIndexes._apply

    def heedless(*arguments):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(Watermarks, "at", lambda self, index, position: 0)
            apply(*arguments)

    patch(global_index.GlobalIndexes, "_apply", heedless)


def range_deletions_leave_local_entries(patch):
    patch(Rows, "delete", lambda self, key: self._store.put(key, None) or 0)


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (writes_do_not_wait_for_the_index, faults.bad_network),
        (a_new_primary_forgets_the_outbox, faults.crash),
        (a_build_reads_only_committed_rows, faults.slow_disk),
        (late_updates_are_accepted, faults.wrong_clock),
        (the_watermark_ignores_the_outbox, faults.bad_network),
        (updates_below_the_watermark_are_accepted, faults.wrong_clock),
        (range_deletions_leave_local_entries, faults.damaged_log),
    ],
)
def test_the_simulator_notices(mistake, fault, monkeypatch):
    mistake(monkeypatch.setattr)
    complaints = r"lacks key|is wrong at|found faults|slipped past|still has outboxes"
    # It is moves that leave rows for a range deletion.
    operations = OPERATIONS if mistake is range_deletions_leave_local_entries else None
    with pytest.raises(SimulationFailure, match=complaints):
        for seed in range(SEEDS_MAX):
            IndexSimulation(seed, faults=[fault], operations=operations).run()
