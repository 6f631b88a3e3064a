"""The key or the index that would have served a request, going by the table as it is now."""

import re
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple, TypeAlias

from shardkv_proto.encoding.indexes import INDEXES_MAX, Index, parse_index_columns
from shardkv_proto.encoding.shell import command_line
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.comparisons import type_name
from shardkv_proto.expressions.paths import MISSING, Path
from shardkv_proto.records import Table
from shardkv_proto.reports.slow import Shape, SlowRequest, Term

Row: TypeAlias = Mapping[str, Any]

WASTED_ROWS_MIN = 10
MANY_ROWS_MIN = 100
QUICK_EACH_S = 0.001

_ON_ROWS = ("scan", "count", "query", "delete range")
_BY_KEY = "It goes by key, so no index would help. Look for"
_WAITS = {
    "get": f"{_BY_KEY} a busy node, a slow disk or a locked row.",
    "write": f"{_BY_KEY} a busy node, a slow disk or copy, or a locked row.",
    "commit": f"{_BY_KEY} rows that other transactions lock, or a slow copy.",
}


class Advice(NamedTuple):
    text: str = ""
    command: str = ""


def is_wasteful(request: SlowRequest) -> bool:
    """Whether most of the rows that it examined were not wanted."""
    wasted = request.examined - request.returned
    return request.kind in _ON_ROWS and wasted >= max(request.returned, WASTED_ROWS_MIN)


def advise(table: Table, shape: Shape, request: SlowRequest, sample: Sequence[Row]) -> Advice:
    if shape.kind in _WAITS:
        if request.examined >= max(MANY_ROWS_MIN, request.seconds / QUICK_EACH_S):
            return Advice("It is a large batch, and each part of it took under 1 ms on average.")
        return Advice(_WAITS[shape.kind], command_line("hot", table.name))
    if shape.kind not in _ON_ROWS:
        return Advice()
    if not shape.filter:
        key = _listed([c.name for c in table.schema.hashed or table.schema.ordered[:1]])
        whole = f"It has no condition, so it reads the rows in turn. To read fewer, give {key}."
        return Advice("" if shape.index or request.examined < MANY_ROWS_MIN else whole)
    if not is_wasteful(request):
        return Advice("It returned most of the rows that it examined, so no index would help much.")
    terms = list(filter(None, (_as_column(table, term, sample) for term in shape.terms)))
    if not terms:
        return Advice(
            "No key or index can serve this filter. One needs a field that is compared with a "
            "value by =, in, <, > or starts_with, and joined to the rest by `and`."
        )
    return _better_way(table, shape, terms)


def _better_way(table: Table, shape: Shape, terms: list[Term]) -> Advice:
    schema = table.schema
    by_key = _served(schema.names, terms, len(schema.hashed))
    by_index = {
        each.name: _served_by(each, terms) for each in table.indexes if each.state != "failed"
    }
    used = by_index.get(shape.index, []) if shape.index else by_key
    if shape.is_dynamodb and shape.kind == "scan":
        used = []
    best = max(by_index, key=lambda name: len(by_index[name]), default="")
    if len(by_key) > len(used) and len(by_key) >= len(by_index.get(best, [])):
        how = "a Query's key condition" if shape.is_dynamodb else "a scan's prefix or filter"
        return Advice(f"The table's key serves this: give {_listed(by_key)} in {how}.")
    if best and len(by_index[best]) > len(used):
        index = next(each for each in table.indexes if each.name == best)
        when = "" if index.state == "ready" else " once it is built"
        return Advice(
            f"Query index {best}{when}: it finds rows by {_listed(by_index[best])}. "
            "Keep any other tests as the query's filter." + _then(shape, terms),
            _query_command(table, index, by_index[best], terms, shape),
        )
    columns = _columns_for(terms)
    if len(columns) <= len(used):
        way = f"Index {shape.index}" if shape.index else "The key"
        return Advice(f"{way} already serves all of this filter that a key or an index can.")
    return _new_index(table, shape, columns)


def _served(columns: Sequence[str], terms: Sequence[Term], needed: int) -> list[str]:
    """The leading columns that the terms narrow, if they fix the first so many."""
    fixed = list(takewhile({t.field for t in terms if t.test != "range"}.__contains__, columns))
    ranged = [name for name in columns[len(fixed) :][:1] if any(t.field == name for t in terms)]
    return fixed + ranged if len(fixed) >= needed else []


def _served_by(index: Index, terms: Sequence[Term]) -> list[str]:
    """An index that leaves out rows which the filter would match serves nothing."""
    names = [column.name for column in index.columns]
    if index.sparse and not {term.field for term in terms}.issuperset(names):
        return []
    return _served(names, terms, index.by == "hash")


def _columns_for(terms: Sequence[Term]) -> list[Term]:
    """Equalities, and then one range. An index takes the elements of only one list."""
    ordered = sorted(terms, key=lambda term: ("=", "contains", "in", "range").index(term.test))
    columns: dict[str, Term] = {}
    for term in ordered:
        if term.test != "contains" or all(each.test != "contains" for each in columns.values()):
            columns.setdefault(term.field, term)
        if term.test == "range" and columns[term.field] is term:
            break
    return list(columns.values())


def _new_index(table: Table, shape: Shape, columns: list[Term]) -> Advice:
    names, schema = [term.field for term in columns], table.schema
    # The key columns that it lacks, before the first one that it could use.
    usable = [n for n, name in enumerate(schema.names) if name in names and not shape.index]
    leading = schema.names[: max(usable[0], len(schema.hashed))] if usable else []
    missing = [name for name in leading if name not in names]
    hint = f"The key would serve this if it also gave {_listed(missing)}. " if missing else ""
    stem = "by_" + "_".join(re.sub(r"\W+", "_", name).strip("_") for name in names)[:50]
    taken = {index.name for index in table.indexes}
    name = next(n for n in (f"{stem}_{i}" if i > 1 else stem for i in count(1)) if n not in taken)
    on = ",".join(f"{term.field}:{term.type}" for term in columns)
    try:
        index = Index(name=name, columns=parse_index_columns(on), scope="local")
        index.check(schema)
        fits = [column.name for column in index.columns] == names
    except InvalidRequest:
        fits = False
    if not fits or table.counters or len(table.indexes) >= INDEXES_MAX:
        return Advice(f"{hint}No index on {_listed(names)} can be added to this table.")
    # DynamoDB can query only an index that has a hash key.
    scope = ["--global", "--by", "hash"] if shape.is_dynamodb else ["--local"]
    if shape.is_dynamodb and columns[0].test == "range":
        return Advice(f"{hint}A Query needs an equality. Add one, and index it with {names[0]}.")
    return Advice(
        f"{hint}No index serves this. Make one on {_listed(names)}, and query it."
        + _then(shape, columns),
        command_line("index", "create", table.name, name, options=["--on", on, *scope]),
    )


def _then(shape: Shape, terms: Sequence[Term]) -> str:
    each = " Make one query for each value of `in`." * any(term.test == "in" for term in terms)
    return each + " Then delete the rows by key." * (shape.kind == "delete range")


def _as_column(table: Table, term: Term, sample: Sequence[Row]) -> Term | None:
    """With the name and the type that an index would give it. None if none could hold it."""
    path = Path.parse(term.field)
    values = [v for row in sample if (v := path.read(row)) is not MISSING and v is not None]
    field = term.field
    if term.test == "contains":
        if field in table.schema.names or not all(isinstance(v, list | set) for v in values):
            return None  # A search of text.
        field, values = f"{field}[]", [each for v in values for each in v if each is not None]
    types: set[str] = {c.type for c in table.schema.columns if c.name == field}
    types |= {c.type for index in table.indexes for c in index.columns if c.name == field}
    types = types or set(map(type_name, values))
    if types in ({"int", "float"}, {"int", "decimal"}):
        types.remove("int")
    if len(types) > 1:
        return Term(field, term.test)
    return Term(field, term.test, types.pop() if types else term.type)


def _query_command(
    table: Table, index: Index, served: list[str], terms: Sequence[Term], shape: Shape
) -> str:
    fixed = {term.field for term in terms if term.test != "range"}
    prefix = [re.sub(r"\W+", "_", n).strip("_").upper() or "VALUE" for n in served if n in fixed]
    options = ["--gte", "LOW", "--lte", "HIGH"] * (len(prefix) < len(served))
    options += ["--count"] * (shape.kind == "count")
    return command_line("query", table.name, index.name, key=prefix, options=options)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
