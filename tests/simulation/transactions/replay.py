"""Holds the records of attempts against the true order of commits."""

from collections import defaultdict
from itertools import takewhile

from shardkv_deploy.chaos.serializability import Append, Read, Transaction, find_anomaly
from shardkv_proto.encoding.rows import expiry_of, fields_of
from tests.simulation.transactions.records import Plain, Row, Saw, has_least
from tests.simulation.world import SimulationFailure


def replay(records, truth, erased=()):
    """`erased` are the rows that a range deletion may have taken."""
    versions = defaultdict(set)  # At which each attempt's rows are, by its serial.
    for change in truth.changes:
        if change.new:
            versions[fields_of(change.new)["by"]].add(change.version)
    deleted = set()  # Rows and versions, with None for any version.
    for record in records:
        traces = versions[record.serial]
        if record.outcome == "aborted" and traces:
            raise SimulationFailure(f"{record} was refused, but took effect at {traces}")
        if len(traces | {record.version} - {0}) > 1:
            raise SimulationFailure(f"{record} took effect more than once, at {traces}")
        if record.written and (version := max(traces, default=record.version)):
            deleted |= {(row, version) for row in _replay(record, truth, version)}
        elif record.outcome == "unknown":  # If it only deleted, no row can tell that it committed.
            last = {step.row: step.after(None) for step in record.written}
            if not any(last.values()):
                deleted |= {(row, None) for row in last}
        elif record.version:
            _replay_reads(record, truth)
    for change in truth.changes:
        row = Row(change.table, *change.key)
        is_explained = change.new or expiry_of(change.old) or row in erased
        if not (is_explained or {(row, change.version), (row, None)} & deleted):
            raise SimulationFailure(f"nobody deleted {row} at {change.version}")


def _fields(truth, row, at):
    stored = truth.row(row.table, (row.group, row.key), at)
    return fields_of(stored) if stored else None


def _misread(step, fields_now):
    for row, seen in step.fields.items():
        if seen != (true if has_least(true := fields_now(row), step.least) else None):
            return f"read {seen} in {row}, which held {true}"
    return ""


def _replay(record, truth, version):
    """Returns the rows that it wrote."""
    written = {}

    def fields_now(row):
        return written[row] if row in written else _fields(truth, row, version - 1)

    for step in record.steps:
        if isinstance(step, Saw):
            if wrong := _misread(step, fields_now):
                raise SimulationFailure(f"{record} {wrong} when it committed at {version}")
        elif step.holds(old := fields_now(step.row)):
            written[step.row] = step.after(old)
        else:
            raise SimulationFailure(f"{record} committed, though {step.row} held {old}")
    for row, new in written.items():
        if new != (true := _fields(truth, row, version)):
            raise SimulationFailure(f"{record} left {true} in {row} at {version}, not {new}")
    return written


def _replay_reads(record, truth):
    for step in record.steps:
        if wrong := _misread(step, lambda row: _fields(truth, row, record.version)):
            raise SimulationFailure(f"{record} {wrong} at its version")


def check_lists(records):
    if anomaly := find_anomaly(each for record in records for each in _as_transactions(record)):
        raise SimulationFailure(f"not strictly serializable: {anomaly}")


def _as_transactions(record):
    def steps_of(steps):
        for step in steps:
            if isinstance(step, Saw):
                for row, fields in step.fields.items():
                    yield Read(row, tuple(fields.get("items", ())) if fields else ())
            elif step.element:
                yield Append(step.row, step.element)

    kind = "plain call" if isinstance(record.attempt, Plain) else "attempt"
    when = record.start, record.end, f"{kind} {record.serial}"
    yield Transaction([*steps_of(record.steps)], record.outcome, *when)
    if record.reads_held:
        reads = takewhile(lambda step: isinstance(step, Saw), record.steps)
        yield Transaction([*steps_of(reads)], "committed", *when)
