"""What the user must check, since the advisor cannot know it or cannot mend it."""

from collections.abc import Iterator

from shardkv_cli.advisor.model import CandidateKey
from shardkv_cli.advisor.phrases import amount, listed, percent
from shardkv_cli.advisor.replay import WINDOW_ROWS_PER_NODE_MIN
from shardkv_cli.advisor.study import CHANGES, NODE_BYTES, Study
from shardkv_cli.terminal import counted
from shardkv_proto.encoding.expiry import format_ttl
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.limits import PARTITIONS_MAX

SAMPLE_ROWS_MIN = 1_000
_SAY_SO = "name the fields that updates change with --changes, or give --changes '' if none do"


def cautions(study: Study, schema: Schema, candidates: list[CandidateKey]) -> Iterator[str]:
    best = candidates[0]
    if not study.workload.reads:
        yield "No reads were described. Give --lookup, --scan or --filter."
    yield from _of_uniqueness(study, schema)
    yield from _of_changes(study, schema, candidates)
    yield from _of_columns(study, schema, best)
    yield from _of_plans(study, schema, best)
    yield from _of_load(study, best)


def _of_uniqueness(study: Study, schema: Schema) -> Iterator[str]:
    if study.new_id in schema.names:
        yield (
            "No fields that fit a key tell all the rows apart. Before you load them, give each a "
            f"random uuid in a new column, {study.new_id}."
        )
    elif not study.live and not any(set(n) <= set(schema.names) for n in study.workload.unique):
        names = next((n for n in study.identities if set(n) <= set(schema.names)), schema.names)
        yield (
            f"No two of these rows have the same {listed(names)}. Make sure that none ever will, "
            "since a put replaces the row with the same key. If other fields name a row for good, "
            "give them with --unique."
        )


def _of_changes(study: Study, schema: Schema, candidates: list[CandidateKey]) -> Iterator[str]:
    best = candidates[0]
    for name in (name for name in study.kept if name in study.changing):
        yield f"Field {name} is in the key, so to change it, delete the row and put it anew."
    if not study.live:
        if study.workload.changing is None and (names := set(schema.names) - {study.new_id}):
            yield (
                "A file does not show which fields change, and a key's fields cannot be updated. "
                f"If {listed(sorted(names, key=schema.names.index), 'or')} may change, say so "
                "with --changes."
            )
        return
    history = study.live.history
    length = format_ttl(study.live.record.history_ms)
    seen = f"{counted(history.updates, 'update')} in the last {length}"
    better = min((c for c in candidates if c.unique), key=lambda c: c.cost)
    is_wanting = best.rises or not all(index.exists for index in best.indexes)
    if better.unproven and is_wanting:
        added = [n for n in better.hash + better.sort + better.range if n not in study.kept]
        yield (
            f"The key {better.label.removesuffix(', salted')} would do better, but only if "
            f"{listed(added)} never {'changes' if len(added) == 1 else 'change'}. The advisor "
            f"cannot know that: the table's history shows {seen}, and nothing older. To have "
            f"that key considered, {_SAY_SO}."
        )
    elif added := [name for name in schema.names if name not in study.kept]:
        yield (
            f"Updates can then no longer change {listed(added, 'or')}. That rests on your "
            f"--changes: the table's history agrees, but shows just {seen}."
        )


def _of_columns(study: Study, schema: Schema, best: CandidateKey) -> Iterator[str]:
    hashed = [index.on[0] for index in best.indexes if index.by == "hash" and not index.exists]
    for name in dict.fromkeys([*schema.names, *hashed]):
        if study.columns[name].type == "float" and not study.live:
            yield f"Field {name} was read as a float. If it is an id or a time, give its --type."
    wished = (name for p in study.workload.patterns if p.access != "filter" for name in p.names)
    for column in (study.columns[name] for name in dict.fromkeys(wished)):
        if column.unfit and column.name not in schema.names:
            is_seen = study.live and column.name in study.live.history.changed
            source = ", as the table's history shows" if is_seen and column.unfit == CHANGES else ""
            yield f"Field {column.name} cannot be in the key, since {column.unfit}{source}."


def _of_plans(study: Study, schema: Schema, best: CandidateKey) -> Iterator[str]:
    rekeys = bool(study.live) and not best.current
    salts = sum(not salt.exists for salt in best.salt)
    if rekeys:
        yield (
            "The rekey only prints a plan. Read it, and approve it as it says. It then copies the "
            "whole table, which stays in use."
        )
        if set(study.kept) != set(schema.names):
            yield f"After it, gets, updates and deletes must give {listed(schema.names)}."
        else:
            yield "After it, programs that scan or query must open the table again."
        if salts:
            yield "Once it is done, ask for advice again to get the commands for the salt."
    elif salts:
        yield (
            "A salt command only prints a plan. Approve it as it says"
            + ", and let it finish before you run the next" * (salts > 1)
            + (
                ". It copies the whole table."
                if study.live
                else ". Do so before you load the rows."
            )
        )
    if study.live and (rekeys or salts) and not study.workload.transactions:
        yield "If transactions write several of its rows, say what those share with --together."


def _of_load(study: Study, best: CandidateKey) -> Iterator[str]:
    plan = best.partitions
    if not study.fits_one_machine and study.nodes < study.nodes_needed:
        yield f"The figures are for {counted(study.nodes, 'node')}, which is too few."
    if study.size_bytes > (study.workload.expected_bytes or study.size_bytes):
        yield "The rows are larger than --expected-size already, so the figures go by the rows."
    if plan.largest_bytes > NODE_BYTES and study.nodes >= study.nodes_needed:
        yield f"One partition would grow to {amount(plan.largest_bytes)}, too much for a node."
    if plan.count == PARTITIONS_MAX:
        yield f"The table would reach a cluster's limit of {PARTITIONS_MAX:,} partitions."
    enough = max(SAMPLE_ROWS_MIN, WINDOW_ROWS_PER_NODE_MIN * study.nodes)
    if study.data.rows < enough:
        yield f"The shares are rough: good ones take {enough:,} rows or more."
    elif best.write_share * study.nodes > 2 and len(best.windows) > 1:
        cure = " `shardkv hot` says what helps." if best.current else ""
        yield f"One node still takes {percent(best.write_share)} of the writes.{cure}"
