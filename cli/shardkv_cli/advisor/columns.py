"""Measures each column, over all of the sample."""

from collections import Counter
from decimal import Decimal
from typing import Any, cast

from shardkv_cli.advisor.model import ColumnProfile, Heavy
from shardkv_cli.advisor.sample import Sample
from shardkv_proto.encoding.keys import ENCODERS, KeyType
from shardkv_proto.encoding.shell import plain
from shardkv_proto.encoding.text import TYPE_NAMES
from shardkv_proto.limits import KEY_BYTES_MAX, TABLE_NAME_CHARACTERS_MAX
from shardkv_router.monitoring.ranks import rank_correlation

MONOTONIC_MIN = 0.9
HEAVIEST_SHOWN = 5
COUNTED_VALUES_MAX = 50_000

_WIDTHS = {"int": 8, "float": 8, "timestamp": 8, "uuid": 16}
_EXACT_INT_MAX = 1 << 53


def profile(data: Sample, writes: Sample, name: str) -> ColumnProfile:
    """`writes` are the rows in the order that they were written, which `data` may be too."""
    kind = _type_of(data.types[name])
    if kind in ("mixed", "nested", "empty"):
        return ColumnProfile(name=name, type=kind, unfit=f"its values are {kind}")
    counts: Counter[Any] = Counter()
    missing, width, exact, encodable = 0, _WIDTHS.get(kind, 0), True, True
    for values in data.chunks(name):
        chunk = Counter(values)
        missing += sum(chunk.pop(nothing, 0) for nothing in (None, "", b""))
        if kind in ("str", "bytes", "decimal"):
            encode = ENCODERS[cast(KeyType, kind)]
            width = max(width, max(map(len, map(encode, chunk)), default=0))
        elif kind == "float":
            encodable &= all(abs(v) <= _EXACT_INT_MAX if type(v) is int else v == v for v in chunk)
        counts.update(chunk)
        if len(counts) > COUNTED_VALUES_MAX or len(counts) * width > 200 * COUNTED_VALUES_MAX:
            counts, exact = Counter(dict(counts.most_common(COUNTED_VALUES_MAX // 100))), False
    if not encodable:
        unfit = "it holds NaN (give --null NaN), or an integer too large for a float"
        return ColumnProfile(name=name, type="mixed", unfit=unfit)
    present = [v for v in writes.picked(name) if v is not None] if name in writes.types else []
    trend = rank_correlation(range(len(present)), present)
    return ColumnProfile(
        name=name,
        type=kind,
        distinct=len(counts) if exact else data.rows - data.repeats([name]).rows - bool(missing),
        missing=missing,
        heaviest=[
            Heavy(plain(value[:KEY_BYTES_MAX] if width > KEY_BYTES_MAX else value), n / data.rows)
            for value, n in counts.most_common(HEAVIEST_SHOWN)
            if n > 1
        ],
        monotonicity=round(trend, 3),
        monotonic=abs(trend) >= MONOTONIC_MIN,
        width=width,
        unfit="it lies inside another field"
        if name in data.paths
        else _unfit(name, kind, missing, width),
    )


def is_nameable(name: str) -> bool:
    """Whether `name:type` can spell it."""
    plainly = name.isprintable() and name == name.strip() and not set(name) & set(",:")
    return plainly and len(name) <= TABLE_NAME_CHARACTERS_MAX


def _type_of(kinds: set[type]) -> str:
    if not kinds <= TYPE_NAMES.keys():
        return "nested"
    if kinds == {int, float}:
        return "float"
    if kinds == {int, Decimal}:
        return "decimal"
    return "empty" if not kinds else "mixed" if len(kinds) > 1 else TYPE_NAMES[next(iter(kinds))]


def _unfit(name: str, kind: str, missing: int, width: int) -> str:
    if not is_nameable(name):
        return "its name is too long, or has a comma, a colon or a control character"
    if kind == "bool":
        return "it is a bool"
    if missing:
        return f"it has no value in {missing:,} of the rows"
    return (
        f"a value is past the key limit of {KEY_BYTES_MAX} bytes" if width > KEY_BYTES_MAX else ""
    )
