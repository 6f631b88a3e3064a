"""Chooses among the candidates, and gives each decision its reason."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from shardkv_cli.advisor.candidates import is_served_by_prefixes, propose
from shardkv_cli.advisor.commands import commands
from shardkv_cli.advisor.model import (
    Advice,
    CandidateKey,
    Clients,
    DesignDecision,
    Recommendation,
    Workload,
)
from shardkv_cli.advisor.replay import SALT_AT_NODE_SHARES, replay
from shardkv_cli.advisor.sample import Sample
from shardkv_cli.advisor.study import NODE_BYTES, NODE_RATE_PER_S, Study
from shardkv_proto.encoding.schema import Schema, check_name
from shardkv_proto.records import Table

SAMPLE_ROWS_MIN = 1_000
KEEP_WITHIN_COST = 0.15  # A live table keeps its key unless another is better by more.

_ROUTES: dict[Clients, tuple[Literal["direct", "router", "any"], str]] = {
    "python": ("direct", "The Python client holds the map, so a request takes 1 hop, not 2."),
    "remote": ("router", "Clients that cannot reach the nodes need only the routers: 2 hops."),
    "other": ("any", "A plain gRPC client has no map. Any node serves or relays: {:.1f} hops."),
}


def advise(
    data: Sample, workload: Workload, writes: Sample | None = None, live: Table | None = None
) -> Advice:
    """`data` is in arrival order, unless `writes` shows that order instead."""
    check_name("table", workload.table)
    study = Study(data, writes or data, workload)
    current = [live.schema] if live else []
    schemas = dict.fromkeys(current + propose(study, live.schema.names if live else ()))
    tried = [(schema, each) for schema in schemas for each in replay(study, schema)]
    tried.sort(key=lambda t: (not t[1].unique, t[1].cost - KEEP_WITHIN_COST * (t[0] in current)))
    (schema, best), candidates = tried[0], [each for _, each in tried]
    decisions = [
        _sharding(study),
        _key(study, schema, candidates),
        _salt(study, candidates),
        *_indexes(best),
        _partitions(study, best),
        DesignDecision(
            "route",
            _ROUTES[workload.clients][0],
            _ROUTES[workload.clients][1].format(2 - 1 / study.nodes),
        ),
    ]
    return Advice(
        table=workload.table,
        rows=data.rows,
        size_bytes=data.size_bytes,
        nodes=study.nodes,
        recommendation=Recommendation(
            shard=not study.fits_one_machine,
            method=best.method,
            hash=best.hash,
            sort=best.sort,
            range=best.range,
            salt=best.salt,
            partitions=best.partitions,
            route=_ROUTES[workload.clients][0],
            indexes=best.indexes,
            decisions=decisions,
            commands=commands(study, schema, best, live),
        ),
        candidates=candidates,
        columns=[study.columns[name] for name in data.types],
        warnings=list(_warnings(study, schema, best, live)),
    )


def _sharding(study: Study) -> DesignDecision:
    rate = study.workload.rate_per_s
    need = _size(study.size_bytes) + (f" and {rate:,.0f} requests a second" if rate else "")
    node = f"One node is good for {_size(NODE_BYTES)} and {NODE_RATE_PER_S:,} requests a second"
    if not study.fits_one_machine:
        reason = f"{node}. With three copies, {need} takes {study.nodes_needed} nodes."
        return DesignDecision("sharding", f"over {study.nodes} nodes", reason)
    reason = f"{node}, and this is {need}. Add nodes only to keep copies; the rest is for growth."
    if not study.workload.expected_bytes:
        reason += " If the rows are only a sample, give --expected-size."
    return DesignDecision("sharding", "do not shard: it fits one machine", reason)


def _key(study: Study, schema: Schema, candidates: list[CandidateKey]) -> DesignDecision:
    best = candidates[0]
    sentences = [
        f"The busiest of {study.nodes} nodes leads {best.data_share:.0%} of the data and takes "
        f"{best.write_share:.0%} of the writes at a time, where {1 / study.nodes:.0%} is even."
    ]
    sentences += [
        f"Each {reach.pattern} reads {reach.partitions:g} of {best.partitions.initial} partitions."
        for reach in best.reach
        if reach.through == "key"
    ]
    if study.new_id not in schema.names:
        sentences.append(f"It is unique in all {study.data.rows:,} rows.")
    for other in candidates[1:]:
        names = other.hash + other.sort + other.range
        if not other.unique and other.method == best.method and names == schema.names[: len(names)]:
            added = ", ".join(schema.names[len(names) :])
            sentences.append(f"Without {added}, {other.overwritten:,} would be overwritten.")
    for other in candidates[1:]:
        if other.range and (lead := study.columns[other.range[0]]).monotonic:
            sentences.append(
                f"Column {lead.name} follows arrival (rank correlation {lead.monotonicity:.2f}): "
                f"in front, it would give one node {other.write_share:.0%} of the writes."
            )
            break
    return DesignDecision(
        "key", f"{best.method}: {best.label.removesuffix(', salted')}", " ".join(sentences)
    )


def _salt(study: Study, candidates: list[CandidateKey]) -> DesignDecision:
    best = candidates[0]
    if not best.salt:
        reason = "Only the hash keys of a compound table are salted."
        if best.method == "compound":
            top = max(_top_share(study, best.hash), 0.001)
            reason = (
                f"The heaviest hash key has {top:.1%} of the rows. Salt is weighed from "
                f"{SALT_AT_NODE_SHARES / study.nodes:.0%}, and used only where it evens the load."
            )
        return DesignDecision("salt", "none", reason)
    plain = next(c for c in candidates if c.label == best.label.removesuffix(", salted"))
    keys = [(", ".join(map(str, salt.key)), salt) for salt in best.salt]
    return DesignDecision(
        "salt",
        "; ".join(f"{key} over {salt.buckets} buckets" for key, salt in keys),
        " ".join(f"{key} has {salt.share:.0%} of the rows or writes." for key, salt in keys)
        + f" Salt takes the busiest node from {plain.write_share:.0%} of the writes to "
        f"{best.write_share:.0%}.",
    )


def _top_share(study: Study, names: list[str]) -> float:
    return max(Counter(study.keys(study.data, names)).values()) / len(study.data.picks)


def _indexes(best: CandidateKey) -> Iterator[DesignDecision]:
    for index in best.indexes:
        place = f"global by {index.by}" if index.by else "local"
        yield DesignDecision("index", f"{','.join(index.on)}: {place}", f"{index.reason}.")
    if not best.indexes:
        yield DesignDecision("index", "none", "The key serves every access pattern that was given.")


def _partitions(study: Study, best: CandidateKey) -> DesignDecision:
    plan, size = best.partitions, _size(study.size_bytes)
    each = f"At {size}, each holds {_size(study.size_bytes // plan.count)}."
    if plan.policy == "fixed":
        reason = "The size and the nodes are known and the hash is even, so nothing need split."
        return DesignDecision("partitions", f"fixed: {plan.count:,}", f"{reason} {each}")
    if plan.policy == "proportional":
        reason = f"The count follows the nodes as you add them: {plan.count:,} on {study.nodes}."
        return DesignDecision(
            "partitions", f"proportional: {plan.per_node} a node", f"{reason} {each}"
        )
    if best.range:
        reason = "Ranges fill unevenly, so they must split. The first boundaries cut the sample."
    elif study.workload.expected_bytes and not study.fits_one_machine:
        reason = "Splits can give the heavy hash keys partitions of their own."
    else:
        reason = "They need no tuning, and split if the table grows."
    return DesignDecision(
        "partitions",
        f"dynamic: {plan.initial:,} at first, split at {_size(plan.split_bytes or 0)}",
        f"{reason} At {size} there will be about {plan.count:,}.",
    )


def _warnings(
    study: Study, schema: Schema, best: CandidateKey, live: Table | None
) -> Iterator[str]:
    workload = study.workload
    if study.fits_one_machine:
        what = "" if workload.expected_bytes else ", unless there is more (give --expected-size)"
        yield f"do not shard: {_size(study.size_bytes)} fits one machine{what}"
    elif study.nodes < study.nodes_needed:
        yield f"{study.nodes} nodes are too few: plan for {study.nodes_needed}"
    if study.new_id in schema.names:
        yield (
            "no columns that fit a key tell all the rows apart: before you load them, give each "
            f"a random uuid in a new column, {study.new_id}"
        )
    elif not live:
        asked = {name for p in workload.patterns if p.access == "lookup" for name in p.equal}
        if not set(schema.names) <= asked:
            yield (
                f"({', '.join(schema.names)}) is unique in these rows: make sure that it is in "
                "all, and never changes, since a put replaces the row with the same key"
            )
    for name in dict.fromkeys(
        [*schema.names, *(n for i in best.indexes if i.by == "hash" for n in i.on)]
    ):
        if study.columns[name].type == "float":
            yield f"{name} was read as a float: if it is an id or a time, give its --type"
    for pattern in workload.patterns:
        for column in (study.columns[name] for name in pattern.names):
            if column.unfit and pattern.access != "filter":
                yield f"{column.name} cannot be in the key, since {column.unfit}"
        if is_served_by_prefixes(study, schema, pattern):
            yield f"a {pattern} takes one scan for each value of {schema.names[0]}"
    if best.write_share * study.nodes > 2 and len(best.windows) > 1:
        yield f"even the best design gives one node {best.write_share:.0%} of the writes"
    if live and set(live.schema.names) != set(schema.names):
        yield f"gets, updates and deletes must then give the new key, ({', '.join(schema.names)})"
    if live and (best.salt or live.schema != schema):
        yield "each salt or rekey copies the table: leave out --approve to see its plan first"
    if not workload.patterns:
        yield "no reads were described: give --lookup, --scan or --filter"
    if study.data.rows < SAMPLE_ROWS_MIN:
        yield f"the shares are rough, with under {SAMPLE_ROWS_MIN:,} rows to go by"


def _size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 5)
    return f"{size / 1000**power:.3g} {['', 'K', 'M', 'G', 'T', 'P'][power]}B"
