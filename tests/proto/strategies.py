"""Hypothesis strategies for keys and rows, leaning towards the values that encodings get wrong."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

from hypothesis import strategies as st

from shardkv_proto.encoding.schema import Column
from shardkv_proto.limits import INT_MAX, INT_MIN

_ZONES = st.sampled_from([UTC, timezone(timedelta(hours=5.75)), timezone(timedelta(hours=-12))])


@st.composite
def _decimals(draw):
    digits = draw(st.integers(0, 1001) | st.integers(0, 10**38 - 1))
    first = draw(st.integers(-2, 2) | st.sampled_from([-999, 999]) | st.integers(-999, 999))
    return Decimal(f"{draw(st.sampled_from('+-'))}{digits}E{first - len(str(digits)) + 1}")


VALUES = {
    "str": st.text("\0\1a\uffff\U0001f600", max_size=3) | st.text(max_size=8),
    "bytes": st.lists(st.sampled_from(b"\0\1\xfe\xff"), max_size=3).map(bytes)
    | st.binary(max_size=8),
    "int": st.integers(-2, 2) | st.integers(INT_MIN, INT_MAX),
    "float": st.floats(allow_nan=False),
    "decimal": _decimals(),
    "timestamp": st.datetimes(datetime(1, 1, 2), datetime(9999, 12, 30), timezones=_ZONES),
    "uuid": st.uuids(allow_nil=True),
}

scalars = st.one_of(st.none(), st.booleans(), *VALUES.values())
sets = st.one_of(*(st.sets(values, max_size=3) for values in VALUES.values()))
_names = st.text(max_size=3)
_nested = st.recursive(
    scalars | sets,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(_names, items, max_size=3),
    max_leaves=6,
)
rows = st.dictionaries(_names, _nested, max_size=4)


@st.composite
def columns_and_two_keys(draw):
    """The second key often repeats values of the first, so that later columns get to decide."""
    kinds = draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=4))
    columns = tuple(Column(f"c{n}", kind, draw(st.booleans())) for n, kind in enumerate(kinds))
    left = tuple(draw(VALUES[kind]) for kind in kinds)
    right = tuple(draw(st.just(old) | VALUES[kind]) for old, kind in zip(left, kinds, strict=True))
    return columns, left, right


@st.composite
def damaged(draw, originals):
    """Valid bytes with a stretch cut out, put in or replaced."""
    data = draw(originals)
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 3)) :]


def nest(levels):
    """Lists and mappings in turn, `levels` deep."""
    value = 0
    for level in range(levels):
        value = {"in": value} if level % 2 else [value]
    return value
