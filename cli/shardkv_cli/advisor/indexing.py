"""The indexes that a key needs: those that the table has come first, and as few more as will do."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from shardkv_cli.advisor.candidates import is_served_by_key, is_served_by_prefixes
from shardkv_cli.advisor.model import IndexAdvice, Pattern
from shardkv_cli.advisor.phrases import listed, percent
from shardkv_cli.advisor.study import Study
from shardkv_cli.terminal import counted
from shardkv_proto.encoding.indexes import INDEX_COLUMNS_MAX
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.limits import NAME_CHARACTERS_MAX

SELECTIVE_VALUES_MIN = {"lookup": 25, "scan": 25, "filter": 100}
SELECTIVE_SHARE_MAX = 0.25
_CONTINUOUS = ("float", "decimal", "timestamp")
_QUANTITIES = ("int", *_CONTINUOUS)


def indexes_for(study: Study, schema: Schema) -> list[IndexAdvice]:
    indexes = list(_existing(study))
    for names, reason in _constraints(study):
        enforcers = [schema.names, *(index.on for index in indexes if index.unique)]
        if not any(set(enforcer) <= set(names) for enforcer in enforcers):
            index = IndexAdvice(name="", on=list(names), scope="global", by="hash", unique=True)
            indexes.append(_named(study, replace(index, reason=reason), indexes))
    # The longest first, since an index also serves whatever needs only its leading columns.
    for pattern in sorted(study.workload.reads, key=lambda pattern: -len(pattern.names)):
        is_served = is_served_by_key(schema, pattern) or serving(study, indexes, pattern)
        if not (is_served or is_served_by_prefixes(study, schema, pattern)):
            indexes.append(_named(study, _design(study, schema, pattern), indexes))
    return [index if index.exists else _ordered(study, index, indexes) for index in indexes]


def serving(study: Study, indexes: Sequence[IndexAdvice], pattern: Pattern) -> IndexAdvice | None:
    """The first index in which the rows that a pattern wants lie side by side."""
    equal, count = set(pattern.equal), len(pattern.equal)
    record = study.live.record if study.live else None
    sparse = {index.name for index in record.indexes if index.sparse} if record else set()
    for index in indexes:
        if index.unique and set(index.on) <= equal:
            return index
        wanted = [pattern.ranged] if pattern.ranged else []
        if set(index.on[:count]) != equal or index.on[count : count + len(wanted)] != wanted:
            continue
        is_range = not equal or (
            pattern.access == "filter" and study.columns[index.on[0]].type in _CONTINUOUS
        )
        lacks_rows = index.name in sparse and len(index.on) > len(pattern.names)
        if not (lacks_rows or (is_range and index.by == "hash")):
            return index
    return None


def is_within_hash_key(schema: Schema, pattern: Pattern) -> bool:
    return bool(schema.hashed) and {column.name for column in schema.hashed} <= set(pattern.equal)


def _existing(study: Study) -> Iterator[IndexAdvice]:
    for index in study.live.record.live_indexes if study.live else ():
        yield IndexAdvice(
            name=index.name,
            on=[column.name for column in index.columns],
            descending=[column.name for column in index.columns if column.descending],
            scope=index.scope,
            by=index.by if index.scope == "global" else None,
            unique=index.unique,
            exists=True,
            reason="The table has it already.",
        )


def _constraints(study: Study) -> Iterator[tuple[Sequence[str], str]]:
    for names in sorted(study.workload.unique, key=len):
        yield names, f"It refuses a second row with the same {listed(names)}, which the key allows."
    if 0 < len(study.kept) <= INDEX_COLUMNS_MAX:
        yield study.kept, "It keeps the old key unique, and finds a row by it."


def _design(study: Study, schema: Schema, pattern: Pattern) -> IndexAdvice:
    """Global if a query matches few rows and its entries spread well, and otherwise local."""
    equal = [study.columns[name] for name in pattern.equal]
    filters = pattern.access == "filter"
    # The widest choice leads, but a filter's quantities go last, where they can take a range.
    equal.sort(
        key=lambda c: (
            filters and c.type in _CONTINUOUS,
            filters and c.type in _QUANTITIES,
            -(c.distinct or 0),
        )
    )
    on = [column.name for column in equal] + ([pattern.ranged] if pattern.ranged else [])
    index = IndexAdvice(name="", on=on, scope="local")
    lead = study.columns[on[0]]
    values, top = lead.distinct or 0, lead.heaviest[0].share if lead.heaviest else 0
    in_ranges = not equal or (filters and lead.type in _QUANTITIES)
    everywhere = "so the matches lie in most partitions anyway"
    if is_within_hash_key(schema, pattern):
        why = "The query gives the hash key, so with --within it asks one node"
    elif values < min(SELECTIVE_VALUES_MIN[pattern.access], study.data.rows / 2):
        why = f"Field {lead.name} has only {counted(values, 'value')}, {everywhere}"
    elif top > SELECTIVE_SHARE_MAX:
        why = f"One value of {lead.name} is in {percent(top)} of the rows, {everywhere}"
    elif in_ranges and study.rises(lead.name):
        why = f"Field {lead.name} follows the clock, so one end of a global index would be hot"
    elif filters and lead.type in _CONTINUOUS:
        why = f"A range of {lead.name} takes in many rows, {everywhere}"
    else:
        reason = (
            f"Field {lead.name} has {counted(values, 'value')}, so a query wants few of the "
            "rows. A global index finds them without asking every node, but a write must also "
            "wait for the index."
        )
        if changing := [name for name in on if name in study.changing]:
            reason += f" So must each update of {listed(changing, 'or')}."
        return replace(index, scope="global", by="range" if in_ranges else "hash", reason=reason)
    return replace(
        index, reason=f"{why}. A local index lies with its rows, and keeps writes cheap."
    )


def _ordered(study: Study, index: IndexAdvice, indexes: Sequence[IndexAdvice]) -> IndexAdvice:
    """Each column goes the way that the commonest scan of it asks."""
    wishes: dict[str, bool] = {}
    for scan in study.workload.reads:
        if scan.ranged and scan.descending is not None and serving(study, indexes, scan) is index:
            wishes.setdefault(scan.ranged, scan.descending)
    return replace(index, descending=[name for name in index.on if wishes.get(name)])


def _named(study: Study, index: IndexAdvice, others: Sequence[IndexAdvice]) -> IndexAdvice:
    taken = {each.name for each in others}
    if study.live:
        taken |= {each.name for each in study.live.record.indexes}
    stem = re.sub(r"[\W_]+", "_", "_".join(["by", *index.on]))[: NAME_CHARACTERS_MAX - 4].strip("_")
    names = (f"{stem}_{number}" if number > 1 else stem for number in range(1, len(taken) + 2))
    return replace(index, name=next(name for name in names if name not in taken))
