"""Proposes keys, and says which access patterns a key serves by itself."""

from collections.abc import Iterator, Sequence

from shardkv_cli.advisor.model import Pattern
from shardkv_cli.advisor.study import Study
from shardkv_proto.encoding.schema import Column, Schema

_PREFIX_VALUES_MAX = 1_000


def propose(study: Study) -> list[Schema]:
    """Each key as a pattern suggests it, and if that would overwrite rows, made unique too."""
    schemas = dict.fromkeys([study.live.record.schema] if study.live else [])
    for hashed, wished in _shapes(study):
        lacking = ([n for n in names if n not in (*hashed, *wished)] for names in study.identities)
        ordered = [*wished, *min(lacking, key=len, default=[])]
        names = [*hashed, *ordered]
        if not study.can_be_key(names):
            continue
        extra = study.tie_breakers(names)
        if study.can_be_key(names + extra):
            schemas[_schema(study, hashed, [*ordered, *extra])] = None
        schemas[_schema(study, hashed, ordered)] = None
    return list(schemas)


def _shapes(study: Study) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """Hashed and ordered columns."""
    for pattern in study.workload.patterns:
        equal, ranged = pattern.equal, pattern.ranged
        if pattern.access == "lookup":
            yield equal, ()
            if study.can_be_key(equal) and not study.overwritten(equal):
                yield (), equal
        elif pattern.access == "together":
            yield equal, ()
        elif ranged and equal:
            yield equal, [ranged]
            if study.rises(ranged):
                yield (), pattern.names
        elif ranged:
            yield (), [ranged]
            if study.rises(ranged) and (prefix := _prefix_for(study)):
                yield (), [prefix, ranged]
    yield study.identities[0] if study.identities else study.tie_breakers([]), ()
    rising = [c for c in study.columns.values() if study.rises(c.name) and not c.unfit]
    if rising:  # The tempting design, for comparison.
        yield (), [max(rising, key=lambda c: (c.type == "timestamp", c.distinct or 0)).name]


def _prefix_for(study: Study) -> str | None:
    """The column with the fewest values that still spreads writes over the nodes."""
    fit = [
        column
        for column in study.columns.values()
        if column.heaviest
        and column.heaviest[0].share <= max(1.1 / study.nodes, 0.1)
        and (column.distinct or 0) <= _PREFIX_VALUES_MAX
        and abs(column.monotonicity) < 0.2
        and not study.rises(column.name)
        and not column.unfit
    ]
    # One that is in the key already adds nothing that could change.
    fit.sort(key=lambda column: (column.name not in study.kept, column.distinct or 0))
    return fit[0].name if fit else None


def _schema(study: Study, hashed: Sequence[str], ordered: Sequence[str]) -> Schema:
    def column(name: str, descending: bool = False) -> Column:
        return Column.parse(f"{name}:{study.columns[name].type}{':desc' * descending}")

    def descends(name: str) -> bool:
        """As the commonest scan of it asks. Otherwise, within a hash key, the newest come first."""
        before = {*hashed, *ordered[: ordered.index(name)]}
        scans = [p for p in study.workload.reads if p.ranged == name]
        scans = [p for p in scans if set(p.equal) == before or not (p.equal or hashed)]
        wish = next((p.descending for p in scans if p.descending is not None), None)
        if wish is None:
            return (
                bool(hashed and scans)
                and study.rises(name)
                and study.columns[name].monotonicity > -0.9
            )
        return wish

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
