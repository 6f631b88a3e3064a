"""Changing a row. Every new value is worked out first, and only then are they stored."""

from collections.abc import Iterable, Mapping
from typing import Any, assert_never

from msgspec.msgpack import Decoder

from shardkv_proto.encoding.rows import decode_value, encode_value, fit_one_set
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.comparisons import NUMBERS, as_element, type_name
from shardkv_proto.expressions.operands import add, can_add, mismatch, reader
from shardkv_proto.expressions.paths import MISSING, Path, Reader, Step, Steps, child, quote
from shardkv_proto.expressions.tree import (
    Action,
    Add,
    Discard,
    Operand,
    Remove,
    Set,
    Update,
    Value,
    decode_tree,
    encode_tree,
    remembering,
    walk,
)
from shardkv_proto.limits import ACTIONS_MAX, ROW_BYTES_MAX, UPDATE_DEPTH_MAX

# Without it, a short update could copy a large field thousands of times before the row is measured.
_COPIED_BYTES_MAX = 2 * ROW_BYTES_MAX

_decoder = Decoder(Update)


def encode_update(schema: Schema, update: Update) -> bytes:
    """Refuses what a node would, as far as that does not depend on the row."""
    try:
        encoded = encode_tree(update)
        decode_update(schema, encoded)
    except (InvalidRequest, RecursionError):
        _check(update)  # The decoder does not say which limit was passed.
        raise
    return encoded


def decode_update(schema: Schema, encoded: bytes) -> Update:
    update, key = _decode(encoded), schema.names
    for action in update.actions:
        if (name := action.path.name or action.path.steps[0]) in key:
            raise InvalidRequest(f"{name!r} is a key column, which an update cannot change", "key")
    return update


@remembering
def _decode(encoded: bytes) -> Update:
    update = decode_tree(_decoder, encoded)
    _check(update)
    return update


def _check(update: Update) -> None:
    count = len(update.actions)
    for action in update.actions:
        match action:
            case Set(_, operand) if not isinstance(operand, Value):
                count += sum(not isinstance(node, Path | Value) for node in _nodes(operand))
            case Add(path, amounts):
                for amount in map(Value.decode, amounts):
                    if type(amount) not in NUMBERS and type(amount) is not set:
                        raise _unfit("add {} to", amount, path, "a number or a set")
                    if amount != amount:  # Most likely a missing value. No later add could undo it.
                        raise InvalidRequest(f"cannot add NaN to {quote(path)}", "wrong_type")
            case Discard(path, elements) if type(given := elements.decode()) is not set:
                raise _unfit("discard {} from", given, path, "a set")
        if count > ACTIONS_MAX:
            raise InvalidRequest(
                f"the update makes too many changes; the limit is {ACTIONS_MAX:,}", "too_large"
            )
    _check_apart([action.path.steps_in({}) for action in update.actions])


def _nodes(operand: Operand) -> Iterable[object]:
    return walk(operand, UPDATE_DEPTH_MAX)


def _unfit(attempt: str, value: object, path: Path, wanted: str) -> InvalidRequest:
    attempt = attempt.format(type_name(value))
    return InvalidRequest(f"cannot {attempt} {quote(path)}: give {wanted}", "wrong_type")


def _check_apart(targets: Iterable[Steps]) -> None:
    seen: set[Steps] = set()
    for steps in sorted(targets, key=len):
        if steps in seen:
            raise InvalidRequest(f"the update changes {quote(steps)} twice", "overlap")
        for length in range(1, len(steps)):
            if steps[:length] in seen:
                both = f"{quote(steps[:length])} and {quote(steps)}"
                raise InvalidRequest(f"the update changes both {both}, which overlap", "overlap")
        seen.add(steps)


def apply_update(update: Update, row: dict[str, Any]) -> dict[str, Any]:
    """Changes the row in place, and returns it. After a refusal it is to be thrown away."""
    copier = _Copier()
    changes: list[tuple[Steps, Any, Any]] = []
    for action in update.actions:
        steps, old = action.path.locate(row)
        try:
            changes.append((steps, old, _new_value(action, old, row, copier)))
        except InvalidRequest as error:
            raise InvalidRequest(f"field {quote(steps)}: {error}", error.code) from None
    if len(changes) > 1:
        _check_apart(steps for steps, _, _ in changes)
        _check_meant_apart(update, row, {steps for steps, _, _ in changes})
        changes.sort(key=lambda change: place if type(place := change[0][-1]) is int else -1)
    if not update.makes_parents:
        for steps, _, _ in changes:
            _parent(row, steps, False)
    # A place is that in the list as it was. So lists grow first, and then close their gaps.
    removals = [
        (_parent(row, steps, False), steps[-1])
        for steps, old, new in changes
        if new is MISSING and old is not MISSING
    ]
    stores = [
        (_parent(row, steps, True), steps, new) for steps, _, new in changes if new is not MISSING
    ]
    for parent, steps, new in stores:
        if type(step := steps[-1]) is int and step < 0:
            before = f"field {quote(steps)} lies before the start of its list"
            raise InvalidRequest(before, "no_parent")
        if type(step) is int and step >= len(parent):
            parent.append(new)
        else:
            parent[step] = new
    _remove(removals)
    return row


def _remove(removals: list[tuple[Any, Step]]) -> None:
    """A list is gone through once, however many of its items go."""
    lists = {}
    for parent, step in removals:
        if type(step) is int:
            parent[step], lists[id(parent)] = MISSING, parent
        else:
            del parent[step]
    for items in lists.values():
        items[:] = [item for item in items if item is not MISSING]


def _check_meant_apart(update: Update, row: Mapping[str, Any], targets: set[Steps]) -> None:
    """Beside a change to `a`, the text `a.b` can hardly mean a new field of that name."""
    for path in (action.path for action in update.actions):
        if path.name and path.name not in row and path.steps[:1] in targets:
            _check_apart([path.steps[:1], path.steps])


def _new_value(action: Action, old: Any, row: Mapping[str, Any], copier: "_Copier") -> Any:
    """MISSING if there is to be none."""
    match action:
        case Set(_, operand):
            if (new := reader(operand, copier.reader)(row)) is MISSING:
                source = next(quote(node) for node in _nodes(operand) if isinstance(node, Path))
                raise InvalidRequest(f"{source} gives no value to set it to", "missing")
            return new
        case Add(_, encoded, for_null):
            amounts = [amount.decode() for amount in encoded]
            if old is MISSING or (old is None and for_null):
                return amounts[0]
            if type(old) is set and type(amounts[0]) is set:
                return _union(old, amounts[0])
            return add(old, next((each for each in amounts if can_add(old, each)), amounts[0]))
        case Discard(_, elements, keeps_empty, for_null):
            if old is MISSING or (old is None and for_null):
                return old
            if type(old) is not set:
                raise mismatch("discard {} from {}", elements.decode(), old)
            given = elements.decode()
            if old and given and _kind_of(old) != _kind_of(given):
                raise _unlike("discard {} from {}", given, old)
            gone = set(map(as_element, given))
            left = {element for element in old if as_element(element) not in gone}
            return left if left or keeps_empty else MISSING
        case Remove():
            return MISSING
    assert_never(action)


def _union(old: set[Any], given: set[Any]) -> set[Any]:
    if not fit_one_set([*old, *given]):
        raise _unlike("add {} to {}", given, old)
    return old | given


def _kind_of(elements: set[Any]) -> type:
    kind = type(next(iter(elements)))
    return int if kind in NUMBERS else kind


def _unlike(attempt: str, *sets: set[Any]) -> InvalidRequest:
    names = [" and ".join(sorted(set(map(type_name, each)))) or "nothing" for each in sets]
    attempt = attempt.format(*(f"a set of {name}" for name in names))
    return InvalidRequest(f"cannot {attempt}", "wrong_type")


def _parent(row: dict[str, Any], steps: Steps, makes: bool) -> Any:
    """The list or mapping that a path ends in."""
    parent: Any = row
    for depth, step in enumerate(steps[:-1], 1):
        inner, wanted = child(parent, step), dict if isinstance(steps[depth], str) else list
        is_absent = inner is MISSING or inner is None
        if is_absent and makes and wanted is dict and type(parent) is dict:
            inner = parent[step] = {}
        if type(inner) is not wanted:
            found = "is missing" if inner is MISSING else f"holds {type_name(inner)}"
            raise InvalidRequest(
                f"field {quote(steps)} cannot be changed: {quote(steps[:depth])} {found}",
                "no_parent",
            )
        parent = inner
    return parent


class _Copier:
    """Reads values that share nothing with the row, which is about to change."""

    def __init__(self) -> None:
        self._room = _COPIED_BYTES_MAX

    def reader(self, path: Path) -> Reader:
        return lambda row: self._copy(path, path.read(row))

    def _copy(self, path: Path, value: Any) -> Any:
        if value is MISSING:
            return value
        encoded = encode_value(value, str(path))
        self._room -= len(encoded)
        if self._room < 0:
            raise InvalidRequest("the update reads over 2 MiB from its row", "too_large")
        return decode_value(encoded)
