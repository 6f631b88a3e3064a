"""The simulator's backups, stale reads and restores, and that each check can fail."""

import re
from collections import Counter
from contextlib import suppress

import pytest
from msgspec.structs import replace

from shardkv_proto.encoding.rows import HEADER
from shardkv_proto.operations import Kind, Status
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.scrubber import Scrubber
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.requests import admission, reads
from shardkv_server.core.requests.snapshots import SnapshotReads
from shardkv_server.core.storage.store import Damaged
from tests.simulation import faults
from tests.simulation.backups import BackupSimulation
from tests.simulation.world import SimulationFailure

SEEDS_A_TEST = 12
SEEDS_MAX = 200


def run_seeds(first):
    marks = Counter()
    for seed in range(first, first + SEEDS_A_TEST):
        try:
            marks += BackupSimulation(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation backups {seed}")
            raise
    return marks


def test_backups_stale_reads_and_restores_hold_under_faults():
    marks = run_seeds(0)
    hard_cases = [
        "a stale get",
        "a stale scan",
        "backup overtaken by batches",
        "restored under faults",
        "turned away by a restore",
        "change of primary",
        "copied afresh",
        "step: split",
    ]
    assert [case for case in hard_cases if not marks[case]] == []


@pytest.mark.soak
@pytest.mark.parametrize("first", range(SEEDS_A_TEST, 3_000, SEEDS_A_TEST))
def test_they_hold_for_many_more_seeds(first):
    assert run_seeds(first)["batch: Outcome"] > 0


def a_backup_reads_the_present(patch):
    patch(SnapshotReads, "scan", lambda self, *request: self._reads.scan(*request[:-1]))


def gets_see_the_end_of_the_log(patch):
    get = reads.Reads._get

    def uncommitted(self, layout, positions, *rest):
        reply = get(self, layout, positions, *rest)
        for slot, status in enumerate(reply.statuses if reply else ()):
            if status == Status.OK:
                partition = self._runtime.map.layout(layout).at(positions[slot])
                if leader := self._partitions[partition.id].leader:
                    reply.values[slot] = leader.log.row(positions[slot])
        return reply

    patch(reads.Reads, "_get", uncommitted)


def a_damaged_row_is_absent(patch):
    row = Copy.get

    def row_or_none(self, position):
        with suppress(Damaged):
            return row(self, position)

    patch(Copy, "get", row_or_none)


def a_node_serves_before_it_has_scrubbed(patch):
    start = Scrubber.start
    # A new node still does, or it would have no sums to check even its own records against.
    patch(Scrubber, "start", lambda self: None if self._partitions else start(self))
    patch(Scrubber, "tick", lambda self: None)


def any_copy_serves_stale_reads(patch):
    refusal = reads.Reads.refusal

    def lenient(self, partition, stale, read):
        is_here = partition.id in self._partitions
        return "" if stale and is_here else refusal(self, partition, stale, read)

    patch(reads.Reads, "refusal", lenient)


def a_table_serves_while_it_is_restored(patch):
    patch(admission, "refusal", lambda layout, body: None)


def loaded_rows_get_new_versions(patch):
    run = Evaluation.run

    def as_put(self, write):
        if write.kind == Kind.LOAD:
            write = replace(write, kind=Kind.PUT, body=write.body[HEADER.size :])
        return run(self, write)

    patch(Evaluation, "run", as_put)


MISTAKES = [
    (a_backup_reads_the_present, faults.slow_disk, "a backup shows batches"),
    (gets_see_the_end_of_the_log, faults.isolation, "a stale get saw what was never committed"),
    (a_damaged_row_is_absent, faults.damaged_record, "a stale get took a row"),
    (a_node_serves_before_it_has_scrubbed, faults.hidden_records, "a stale (get took|scan shows)"),
    (any_copy_serves_stale_reads, faults.hidden_records, "a stale (get took|scan shows)"),
    (a_table_serves_while_it_is_restored, faults.crash, "being restored answered"),
    (loaded_rows_get_new_versions, faults.crash, "differs from its backup"),
]


@pytest.mark.parametrize(("mistake", "fault", "complaint"), MISTAKES)
def test_the_simulator_notices(mistake, fault, complaint, monkeypatch):
    mistake(monkeypatch.setattr)
    for seed in range(SEEDS_MAX):
        try:
            BackupSimulation(seed, [fault]).run()
        except SimulationFailure as failure:
            if re.search(complaint, str(failure)):  # Another check may come first.
                print(f"seed {seed}: {failure}")
                break
    else:
        pytest.fail(f"{SEEDS_MAX} seeds passed that check")
    monkeypatch.undo()
    BackupSimulation(seed, [fault]).run()  # The mistake was the cause.
