"""Any bytes are refused as invalid, or make sense of any row. Nothing else may reach a node."""

from contextlib import suppress
from functools import partial, reduce
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.msgpack import Ext, decode, encode

from shardkv import F
from shardkv.expressions import condition_of, several, update_of
from shardkv_proto.encoding.rows import encode_fields, encode_value
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions import equality
from shardkv_proto.expressions.conditions import compile_where, encode_filter, encode_where
from shardkv_proto.expressions.projections import decode_projection, encode_projection, project
from shardkv_proto.expressions.updates import apply_update, decode_update, encode_update
from shardkv_proto.limits import (
    ACTIONS_MAX,
    ALTERNATIVES_MAX,
    CONDITIONS_MAX,
    EXPRESSION_DEPTH_MAX,
    FILTER_CONDITIONS_MAX,
    PATH_STEPS_MAX,
    SCAN_FIELDS_MAX,
)
from tests.expressions import excesses
from tests.expressions.cases import Cases, condition_with_f, field_of, stored, update_with

SCHEMA = Schema.parse(hash="id:int")

# What MessagePack can hold and no row can, and then what is not even that.
_ODD_ELEMENTS = [[1, "a"], [None], [True], [float("nan")], [[]], [2**64 - 1]]
ODD_VALUES = [
    *map(encode, [2**64 - 1, {1: 2}, [{(1,): 2}], [2**64 - 1], Ext(9, b""), Ext(1, b"short")]),
    *(encode(Ext(2, text)) for text in [b"NaN", b"sNaN", b"Inf", b"1E+1000", b"\xff", b""]),
    *(encode(Ext(3, encode(elements))) for elements in [*_ODD_ELEMENTS, 1]),
    *(b"\x91" * depth + b"\0" for depth in [33, 400, 900, 5_000]),
    reduce(lambda inner, _: encode(Ext(3, b"\x91" + inner)), range(2_000), b"\0"),
    *[b"", b"\xc1", b"\xa1\xff", b"\0\0", b"\xc7\x0c\xff" + bytes(4) + b"\x7f" * 8],
]
ODD_PARTS = [None, True, 0, -1, 2**64 - 1, "", "a", "=", "contains", "append", "size", [], {}]


def damage(cases, encoded):
    """Change some bytes, or else one part of the tree, which leaves more of it to be evaluated."""
    if cases.random.random() < 0.2:
        at, cut, added = cases.random.randrange(len(encoded)), *cases.some([0, 1, 2], 2, 2)
        return encoded[:at] + cases.random.randbytes(added) + encoded[at + cut :]
    slots, lists = [], [tree := decode(encoded)]
    for parent in lists:
        slots += [(parent, at) for at in range(len(parent))]
        lists += [part for part in parent if type(part) is list]
    if cases.random.random() < 0.5:
        slots = [(parent, at) for parent, at in slots if type(parent[at]) is bytes] or slots
    parent, at = cases.pick(slots)
    others = [encode_value(cases.value(), ""), cases.pick(ODD_VALUES), cases.pick(ODD_VALUES)]
    if type(parent[at]) is not bytes:
        others = [cases.pick(ODD_PARTS), decode(encode(cases.pick(lists)))]
    parent[at] = cases.pick(others)
    return encode(tree)


@given(st.integers(0, 1 << 32))
def test_a_damaged_tree_is_invalid_or_takes_any_row(seed):
    random = Random(seed)
    for cases in (Cases(random) for _ in range(10)):
        row, test, paths = cases.row, None, []
        where = damage(cases, encode(condition_with_f(cases.condition(1))))
        fields = damage(cases, encode_projection(several(field_of(cases.field()), 1)))
        with suppress(InvalidRequest):
            test = compile_where(where)
        assert test is None or type(test(stored(row))) is bool
        with suppress(InvalidRequest):
            paths = decode_projection(fields)
        encode_fields(project(stored(row), paths))
        with suppress(InvalidRequest):
            update = damage(cases, encode(update_with([cases.action(), cases.action()])))
            stored(apply_update(decode_update(SCHEMA, update), stored(row)))


def test_a_value_that_no_row_could_hold_does_no_harm_anywhere():
    path, missing = ["path", ["v"]], ["path", ["missing"]]
    rows = [{}, *({"v": v} for v in [1, 0.5, "a", {1}, {"a"}, set(), [0], [[0]], {"a": 1}])]
    for value in (["value", encoded] for encoded in ODD_VALUES):
        operands = [value, ["default", missing, value], ["sum", path, value]]
        sides = [(path, each) for each in operands] + [(value, path), (value, value)]
        for operator in ("=", "<", "starts_with", "contains"):
            for left, right in sides:
                test = None
                with suppress(InvalidRequest):
                    test = compile_where(encode(["compare", operator, left, [right]]))
                assert test is None or {type(test(row)) for row in rows} == {bool}
        actions = [["set", path, each] for each in [*operands, ["append", path, value]]]
        for action in [*actions, ["add", path, [value]], ["discard", path, value]]:
            for row in rows:
                with suppress(InvalidRequest):
                    update = decode_update(SCHEMA, encode(["update", [action]]))
                    stored(apply_update(update, stored(row)))


@pytest.mark.parametrize(
    ("read", "encoded"),
    [
        pytest.param(read, encoded, id=f"{what}: {name}")
        for what, read, trees in [
            ("condition", compile_where, excesses.CONDITIONS_PAST_LIMITS),
            ("update", partial(decode_update, SCHEMA), excesses.UPDATES_PAST_LIMITS),
            ("projection", decode_projection, excesses.PROJECTIONS_PAST_LIMITS),
        ]
        for name, encoded in trees.items()
    ],
)
def test_what_arrives_past_a_limit_is_refused(read, encoded):
    with pytest.raises(InvalidRequest, match=r"limit|too large"):
        read(encoded)


def where(condition):
    return encode_where(condition_of(condition))


def sums(count):
    return reduce(lambda term, _: term + 1, range(count), F("v"))


@pytest.mark.parametrize(
    ("most", "send"),
    [
        (CONDITIONS_MAX, lambda n: where([("v", "!=", None)] * n)),
        (CONDITIONS_MAX, lambda n: where([F("v") == F("w")] * n)),
        (FILTER_CONDITIONS_MAX, lambda n: encode_filter(condition_of([F("v") == 1] * n))),
        (ALTERNATIVES_MAX, lambda n: where(F("v").is_in(range(n)))),
        (EXPRESSION_DEPTH_MAX - 2, lambda n: where(sums(n) > 0)),
        (PATH_STEPS_MAX, lambda n: where([(".".join("v" * n), "=", 1)])),
        (ACTIONS_MAX, lambda n: encode_update(SCHEMA, update_of(remove=map(str, range(n))))),
        (SCAN_FIELDS_MAX, lambda n: encode_projection(several(["v"] * n, SCAN_FIELDS_MAX))),
    ],
)
def test_a_client_sends_up_to_each_limit_and_names_it_beyond(most, send):
    assert send(most)
    with pytest.raises(InvalidRequest, match="limit"):
        send(most + 1)


def test_a_tree_far_too_deep_is_refused_and_freed():
    with pytest.raises(InvalidRequest, match="nesting limit"):
        where(sums(200_000) > 0)


def test_an_update_cannot_copy_a_large_field_without_end():
    update = update_of(set={f"copy{n}": F("v") for n in range(1_000)})
    with pytest.raises(InvalidRequest, match="reads over 2 MiB") as refusal:
        apply_update(update, {"v": bytes(500_000)})
    assert refusal.value.code == "too_large"


def test_a_value_is_gone_through_once_however_many_conditions_ask(monkeypatch):
    items, spelled, scalar = list(range(1_000)), [], equality._scalar
    parts = [F("a") == F("b"), F("a").contains(7), F("a") == F("missing").default(items)]
    test = compile_where(where(parts * 33))
    monkeypatch.setattr(equality, "_scalar", lambda value: spelled.append(value) or scalar(value))
    row = {"a": list(items), "b": list(items)}
    assert test(row)
    assert len(spelled) == 3 * len(items)  # `a` whole and by its elements, and `b`.
    row["b"][0] = None
    assert not test(row)
