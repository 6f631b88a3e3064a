"""Expressions just past each limit, as a caller that skips the client's checks would send them."""

from functools import reduce

from msgspec.msgpack import encode

from shardkv_proto.limits import (
    ACTIONS_MAX,
    ALTERNATIVES_MAX,
    CONDITIONS_MAX,
    EXPRESSION_BYTES_MAX,
    EXPRESSION_DEPTH_MAX,
    PATH_STEPS_MAX,
    SCAN_FIELDS_MAX,
    SEARCHES_MAX,
    UPDATE_DEPTH_MAX,
)

_PATH, _LONG_PATH = ["path", ["v"]], ["path", ["v"] * (PATH_STEPS_MAX + 1)]
_ONE, _TEXT = ["value", encode(1)], ["value", encode("a")]
_LARGE = ["value", encode(bytes(EXPRESSION_BYTES_MAX))]
_EXISTS = ["exists", _PATH]


def _nested(wrap, core, times):
    return reduce(lambda inner, _: wrap(inner), range(times), core)


def _encoded(trees):
    return {name: tree if type(tree) is bytes else encode(tree) for name, tree in trees.items()}


_SUMS = _nested(lambda inner: ["sum", inner, _ONE], _PATH, EXPRESSION_DEPTH_MAX)
_UPDATE_SUMS = _nested(lambda inner: ["sum", inner, _ONE], _PATH, UPDATE_DEPTH_MAX)
_DEFAULTS = _nested(lambda inner: ["default", _PATH, inner], _ONE, 20)

CONDITIONS_PAST_LIMITS = _encoded(
    {
        "bytes": ["compare", "=", _PATH, [_LARGE]],
        "steps": ["exists", _LONG_PATH],
        "depth": _nested(lambda inner: ["not", inner], _EXISTS, EXPRESSION_DEPTH_MAX - 1),
        "depth of the stack": b"\x92\xa3not" * 100_000 + encode(_EXISTS),
        "depth of an operand": ["compare", "<", _SUMS, [_ONE]],
        "depth of a value": ["compare", "=", _PATH, [["value", b"\x91" * 500 + b"\0"]]],
        "conditions": ["and", [_EXISTS] * (CONDITIONS_MAX + 1)],
        "conditions in all": ["or", [["and", [_EXISTS] * CONDITIONS_MAX], _EXISTS]],
        "empty groups": ["or", [["and", [["or", []]] * CONDITIONS_MAX]] * 2],
        "needless groups": ["or", [["and", [_EXISTS]]] * CONDITIONS_MAX],
        "needless negations": ["or", [["not", ["not", _EXISTS]]] * CONDITIONS_MAX],
        "fallbacks": ["or", [["compare", "<", _DEFAULTS, [_ONE]]] * (CONDITIONS_MAX // 20 + 1)],
        "paths to compare with": ["compare", "=", _PATH, [_PATH] * (CONDITIONS_MAX + 1)],
        "texts to search for": ["compare", "contains", _PATH, [_TEXT] * (SEARCHES_MAX + 1)],
        "texts to measure": ["compare", "=", _ONE, [["size", _PATH, True]] * (SEARCHES_MAX + 1)],
        "cases": ["cases", [[["cases", [[_EXISTS, True]] * CONDITIONS_MAX, False], True]], False],
        "values": ["compare", "=", _PATH, [_ONE] * (ALTERNATIVES_MAX + 1)],
        "values in all": ["or", [["compare", "=", _PATH, [_ONE] * ALTERNATIVES_MAX]] * 2],
    }
)
_HALF = range(ACTIONS_MAX // 2 + 1)
UPDATES_PAST_LIMITS = _encoded(
    {
        "bytes": ["update", [["set", _PATH, _LARGE]]],
        "steps": ["update", [["remove", _LONG_PATH]]],
        "depth": ["update", [["set", _PATH, _UPDATE_SUMS]]],
        "actions": ["update", [["remove", ["path", [str(n)]]] for n in range(ACTIONS_MAX + 1)]],
        "sums": ["update", [["set", ["path", [f"f{n}"]], ["sum", _ONE, _ONE]] for n in _HALF]],
    }
)
PROJECTIONS_PAST_LIMITS = _encoded(
    {
        "bytes": [["path", ["v" * EXPRESSION_BYTES_MAX]]],
        "steps": [_LONG_PATH],
        "fields": [_PATH] * (SCAN_FIELDS_MAX + 1),
    }
)
