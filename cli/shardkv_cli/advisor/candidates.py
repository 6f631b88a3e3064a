"""Proposes keys, and says how each access pattern would be served under one."""

from collections.abc import Iterator, Sequence

from shardkv_cli.advisor.model import IndexAdvice, Pattern
from shardkv_cli.advisor.study import Study
from shardkv_proto.encoding.schema import Column, Schema

SELECTIVE_VALUES_MIN = {"lookup": 25, "scan": 25, "filter": 100}
SELECTIVE_SHARE_MAX = 0.25
_PREFIX_VALUES_MAX = 1_000
_QUANTITIES = ("int", "float", "decimal", "timestamp")


def propose(study: Study, kept: Sequence[str]) -> list[Schema]:
    """Each key as a pattern suggests it, and if that would overwrite rows, made unique too.

    Each has the `kept` columns of a live table's key. Any others may be unique only by luck.
    """
    schemas: dict[Schema, None] = {}
    for hashed, wished in _shapes(study, kept):
        ordered = [*wished, *(name for name in kept if name not in (*hashed, *wished))]
        names = [*hashed, *ordered]
        if not study.can_be_key(names):
            continue
        extra = study.tie_breakers(names)
        if study.can_be_key(names + extra):
            schemas[_schema(study, hashed, [*ordered, *extra])] = None
        schemas[_schema(study, hashed, ordered)] = None
    return list(schemas)


def _shapes(study: Study, kept: Sequence[str]) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """Hashed and ordered columns."""
    for pattern in study.workload.patterns:
        equal, ranged = pattern.equal, pattern.ranged
        if pattern.access == "lookup":
            yield equal, ()
            if study.can_be_key(equal) and not study.overwritten(equal):
                yield (), equal
        elif ranged and equal:
            yield equal, [ranged]
            if study.columns[ranged].monotonic:
                yield (), pattern.names
        elif ranged:
            yield (), [ranged]
            if study.columns[ranged].monotonic and (prefix := _prefix_for(study, ranged)):
                yield (), [prefix, ranged]
    yield kept or study.tie_breakers([]), ()
    rising = [c for c in study.columns.values() if c.monotonic and not c.unfit]
    if rising:  # The tempting design, for comparison.
        yield (), [max(rising, key=lambda c: (c.type == "timestamp", c.distinct or 0)).name]


def _prefix_for(study: Study, rising: str) -> str | None:
    """The column with the fewest values that still spreads writes over the nodes."""
    fit = [
        column
        for column in study.columns.values()
        if column.heaviest
        and column.heaviest[0].share <= 1.1 / study.nodes
        and (column.distinct or 0) <= _PREFIX_VALUES_MAX
        and abs(column.monotonicity) < 0.2
        and column.name != rising
        and not column.unfit
    ]
    return min(fit, key=lambda column: column.distinct or 0).name if fit else None


def _schema(study: Study, hashed: Sequence[str], ordered: Sequence[str]) -> Schema:
    def column(name: str, descending: bool = False) -> Column:
        return Column.parse(f"{name}:{study.columns[name].type}{':desc' * descending}")

    wishes = {p.ranged: p.descending for p in study.workload.patterns if p.ranged}

    def descends(name: str) -> bool:
        """Within a hash key, the newest come first unless the user says otherwise."""
        wish = wishes.get(name, False)
        return bool(hashed) and study.columns[name].monotonicity > 0.9 if wish is None else wish

    return Schema(tuple(map(column, hashed)), tuple(column(n, descends(n)) for n in ordered))


def is_served_by_key(schema: Schema, pattern: Pattern) -> bool:
    """Whether the rows that it wants lie side by side."""
    names, count = schema.names, len(pattern.equal)
    if set(names) <= set(pattern.equal):
        return True
    if set(names[:count]) != set(pattern.equal) or count < len(schema.hashed):
        return False
    return pattern.ranged in (None, names[count])


def is_served_by_prefixes(study: Study, schema: Schema, pattern: Pattern) -> bool:
    """Whether it takes one scan for each value of a range key's first column."""
    few = (study.columns[schema.names[0]].distinct or 0) <= _PREFIX_VALUES_MAX
    return few and not schema.hashed and not pattern.equal and [pattern.ranged] == schema.names[1:2]


def index_for(study: Study, pattern: Pattern) -> IndexAdvice:
    """Global if a query matches few rows and its entries spread well, and otherwise local."""
    equal = [study.columns[name] for name in pattern.equal]
    filters = pattern.access == "filter"
    # The widest choice leads, but a filter's quantities go last, where they can take a range.
    equal.sort(key=lambda c: (filters and c.type in _QUANTITIES, -(c.distinct or 0)))
    on = [column.name for column in equal] + ([pattern.ranged] if pattern.ranged else [])
    lead = study.columns[on[0]]
    values, top = lead.distinct or 0, lead.heaviest[0].share if lead.heaviest else 0
    facts = f"{lead.name} has {values:,} values" + (
        f", the heaviest in {top:.1%} of rows" * bool(top)
    )
    in_ranges = not equal or (filters and lead.type in _QUANTITIES)
    few = values < min(SELECTIVE_VALUES_MIN[pattern.access], study.data.rows / 2)
    if few or top > SELECTIVE_SHARE_MAX:
        reason = "matches lie in most partitions anyway, and a global index would be lopsided"
    elif in_ranges and lead.monotonic:
        reason = "it rises with time, so a global index by range would have one hot end"
    elif filters and lead.type in ("float", "decimal", "timestamp"):
        reason = "a range of it matches rows in most partitions, and local writes are cheaper"
    elif in_ranges:
        return IndexAdvice(on, "global", "range", f"{facts}, and a range of them lies together")
    else:
        return IndexAdvice(on, "global", "hash", f"{facts}, so one partition has all the matches")
    return IndexAdvice(on, "local", None, f"{facts}: {reason}")
