"""The chosen design in plain words: what to do, and then why."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal

from shardkv_cli.advisor.model import (
    CandidateKey,
    Clients,
    DesignDecision,
    IndexAdvice,
    Reach,
    Salt,
)
from shardkv_cli.advisor.phrases import amount, listed, percent
from shardkv_cli.advisor.study import COPIES, NODE_BYTES, NODE_RATE_PER_S, Study
from shardkv_cli.terminal import counted
from shardkv_proto.encoding.schema import Column, Schema

ROUTES: dict[Clients, tuple[Literal["direct", "router", "any"], str]] = {
    "python": ("direct", "The Python client sends each request straight to the node with the row."),
    "remote": ("router", "Clients that cannot reach the nodes go through a router: one more hop."),
    "other": ("any", "A plain gRPC client may ask any node, which answers or passes it on."),
}


def summary(study: Study, schema: Schema, best: CandidateKey) -> Iterator[str]:
    indexes = [index for index in best.indexes if not index.exists]
    salts = [salt for salt in best.salt if not salt.exists]
    if best.current:
        yield "Keep the table's key." if indexes or salts else "Keep the table as it is."
    else:
        yield f"{'Give the table a new key. ' * bool(study.live)}{_arrangement(study, schema)}"
    used = {reach.index for reach in best.reach}
    for index in best.indexes:
        if index.exists and index.name in used:
            reads = listed(f"'{r.pattern}'" for r in best.reach if r.index == index.name)
            yield f"Its index {index.name} already serves {reads}."
    for index in indexes:
        yield f"Add a {'unique' if index.unique else index.scope} index on {_columns(index)}."
    if salts:
        yield (
            f"Salt the busy {'/'.join(best.hash)} {listed(map(_name, salts))}, to spread "
            f"{'its' if len(salts) == 1 else 'their'} rows over several partitions."
        )
    size = amount(study.size_bytes)
    if not study.fits_one_machine:
        yield f"For {_load(study)}, plan for {study.nodes_needed:,} nodes or more."
    elif not study.live:
        yield f"You do not need to shard yet: {size} fits one machine. This design can grow."


def decisions(
    study: Study, schema: Schema, candidates: list[CandidateKey]
) -> Iterator[DesignDecision]:
    best = candidates[0]
    yield _key(study, schema, candidates)
    alike = defaultdict(list)
    for reach in best.reach:
        alike[reach.index, _how_read(study, schema, best, reach)].append(f"'{reach.pattern}'")
    for (name, how), reads in alike.items():
        way = f"index {name}" if name else "the key"
        yield DesignDecision("read", f"{way} serves {listed(reads)}", how)
    yield from _transactions(best)
    for index in best.indexes:
        kind = "global and unique" if index.unique else index.scope
        yield DesignDecision("index", f"{index.name} on {_columns(index)}, {kind}", index.reason)
    if best.method == "compound":
        yield _salt(study, candidates)
    yield _sharding(study)
    yield _partitions(study, best)
    yield DesignDecision("route", *ROUTES[study.workload.clients])


def _arrangement(study: Study, schema: Schema) -> str:
    def ordered(column: Column) -> str:
        first = "newest" if study.columns[column.name].type == "timestamp" else "highest"
        return f"{column.name} ({first} first)" if column.descending else column.name

    order = ", then ".join(map(ordered, schema.ordered))
    if not schema.hashed:
        return f"Keep the rows sorted by {order}, and give each node a range of them."
    hashed = listed(column.name for column in schema.hashed)
    if not order:
        return f"Spread the rows over the nodes by a hash of {hashed}."
    return f"Spread the rows by a hash of {hashed}, and sort those that share it by {order}."


def _columns(index: IndexAdvice) -> str:
    names = [f"{name}:desc" if name in index.descending else name for name in index.on]
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


def _name(salt: Salt) -> str:
    return "/".join(map(repr, salt.key))


def _load(study: Study) -> str:
    rate = round(study.workload.rate_per_s or 0)
    return amount(study.size_bytes) + f" and {counted(rate, 'request')} a second" * bool(rate)


def _key(study: Study, schema: Schema, candidates: list[CandidateKey]) -> DesignDecision:
    best, sentences = candidates[0], []
    if study.nodes > 1:
        sentences.append(
            f"The busiest of {study.nodes} nodes takes {percent(best.write_share)} of the writes "
            f"and serves {percent(best.data_share)} of the data. An even share is "
            f"{percent(1 / study.nodes)}."
        )
    if rising := next((c for c in candidates if c.rises and (c.current or not study.live)), None):
        lead = rising.range[0]
        if rising.current:
            start = f"The present key begins with {lead}, which follows the clock, so it sends"
        elif study.columns[lead].monotonic:
            start = f"A key that begins with {lead} would send"
        else:
            start = f"If {lead} follows the clock, a key that begins with it would send"
        sentences.append(f"{start} every new row to one node.")
    for other in candidates[1:]:
        names = other.hash + other.sort + other.range
        if not other.unique and other.method == best.method and names == schema.names[: len(names)]:
            added = listed(schema.names[len(names) :])
            sentences.append(f"Without {added}, {other.overwritten:,} of the rows would be lost.")
    asked = {name for pattern in study.workload.patterns for name in pattern.names}
    ranged = next((p.ranged for p in study.workload.reads if p.ranged in schema.names), None)
    last = schema.names[-1]
    if ranged and last != ranged and last in asked and not best.current and study.identities:
        sentences.append(f"With {last} at its end, rows with the same {ranged} stay apart.")
    if not sentences:
        sentences.append("No two rows share it.")
    return DesignDecision("key", best.label.removesuffix(", salted"), " ".join(sentences))


def _how_read(study: Study, schema: Schema, best: CandidateKey, reach: Reach) -> str:
    total, touched = best.partitions.initial, round(reach.partitions)
    where = "one partition" if touched == 1 else f"about {touched:,} of the {total:,} partitions"
    where = "every partition" if touched == total > 1 else where
    if reach.through == "key":
        how = f"The rows lie side by side, so a read asks {where}."
        if best.range and "scan" in reach.pattern:
            how = "The rows lie side by side, so a read asks only the partitions of its range."
    elif reach.through == "key prefixes":
        lead = study.columns[schema.names[0]]
        how = f"A read takes one scan for each of the {lead.distinct:,} values of {lead.name}."
    elif reach.through == "local index":
        how = f"A read asks {where}, and the nodes filter and count the rows."
    else:
        how = f"A read asks the index, and then fetches the rows from {where}."
    if reach.reverse:
        how += " They are stored the other way round: read with --reverse, or reverse=True."
    return how


def _transactions(best: CandidateKey) -> Iterator[DesignDecision]:
    crossing = (
        "Across partitions it is just as atomic, but it locks its rows and takes three replicated "
        "writes, two of them before it returns."
    )
    for each in best.transactions:
        rows = f"rows with the same {listed(each.together)}"
        if each.crossing_share == 1:
            yield DesignDecision("transaction", f"{rows} lie in different partitions", crossing)
            continue
        reason = "A transaction within one partition is one replicated write."
        if each.crossing_share:
            reason += f" Salt parts {percent(each.crossing_share)} of the rows from their fellows."
        if best.range:
            reason += " A split may come between a few of them."
        reason += " One that also writes another table, or a new unique value, is not within one."
        yield DesignDecision("transaction", f"{rows} share a partition", f"{reason} {crossing}")


def _salt(study: Study, candidates: list[CandidateKey]) -> DesignDecision:
    best = candidates[0]
    if not best.salt:
        counts = Counter(study.keys(study.data, best.hash))
        top = percent(max(counts.values()) / counts.total())
        reason = f"The commonest {'/'.join(best.hash)} has {top} of the rows."
        is_together = any(each.crossing_share < 1 for each in best.transactions)
        cost = ", and would part rows that are written together" * is_together
        return DesignDecision("salt", "none", f"{reason} Salt would gain too little{cost}.")
    new = [salt for salt in best.salt if not salt.exists]
    measure = "rows or writes" if study.live else "rows"
    sentences = [f"{_name(salt)} has {percent(salt.share)} of the {measure}." for salt in new]
    if new:
        key = best.label.removesuffix(", salted")
        before = next(c for c in candidates[1:] if c.label.removesuffix(", salted") == key)
        sentences.append(
            f"The busiest node takes {percent(before.write_share)} of the writes without this "
            f"salt, and {percent(best.write_share)} with it."
        )
    else:
        sentences.append("The table has this salt already.")
    sentences.append("Your code stays the same, but a scan of a salted key reads every bucket.")
    choice = "; ".join(f"{_name(salt)} in {salt.buckets} buckets" for salt in best.salt)
    return DesignDecision("salt", choice, " ".join(sentences))


def _sharding(study: Study) -> DesignDecision:
    node = (
        f"A node is taken to carry {amount(NODE_BYTES)} and {NODE_RATE_PER_S:,} requests a second."
    )
    if not study.fits_one_machine:
        reason = f"{node} This is {_load(study)}, and each row has {COPIES} copies."
        return DesignDecision("sharding", f"needs {study.nodes_needed:,} nodes", reason)
    reason = f"{node} This is {_load(study)}, so more nodes serve only to survive a failure."
    if not study.workload.expected_bytes:
        reason += " If the table will be larger, give --expected-size."
    return DesignDecision("sharding", "not needed, since it fits one machine", reason)


def _partitions(study: Study, best: CandidateKey) -> DesignDecision:
    plan = best.partitions
    if plan.policy == "fixed":
        choice, why = f"{plan.count:,}, fixed", "They never split."
    elif plan.policy == "proportional":
        choice = f"{plan.per_node} for each node"
        why = f"Their number follows the nodes: {plan.count:,} on {counted(study.nodes, 'node')}."
    else:
        when = "now" if best.current and all(salt.exists for salt in best.salt) else "at first"
        choice = f"{plan.initial:,} {when}, each splitting at {amount(plan.split_bytes or 0)}"
        why = "They split by themselves as the table grows."
    size, each = amount(study.size_bytes), amount(study.size_bytes // plan.filled)
    if plan.filled == plan.count:
        growth = f"At {size}, expect {plan.count:,} of about {each} each."
    else:
        growth = (
            f"At {size}, at most {plan.filled:,} of {plan.count:,} hold rows, about {each} each."
        )
    if plan.largest_bytes > 2 * study.size_bytes / plan.filled:
        growth += f" The largest has {amount(plan.largest_bytes)} or more."
    if best.method == "compound" and (plan.filled < plan.count or "largest" in growth):
        growth += f" No split parts the rows of one {'/'.join(best.hash)}."
    return DesignDecision("partitions", choice, f"{why} {growth}")
