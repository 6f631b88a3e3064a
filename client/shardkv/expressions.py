"""Conditions and updates as Python callers write them, compiled to the tree that nodes evaluate."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import islice
from operator import index
from typing import Any, NoReturn, SupportsIndex, TypeAlias

from shardkv_proto.encoding.elements import EACH, is_path
from shardkv_proto.encoding.scalars import native
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions import tree
from shardkv_proto.expressions.paths import Path, quote
from shardkv_proto.expressions.tree import Compare, Condition, Default, Operand, Operator, Value
from shardkv_proto.limits import ACTIONS_MAX, ALTERNATIVES_MAX, CONDITIONS_MAX

_NULL, _NO_ITEMS = Value.of(None, ""), Value.of([], "")
_OPERATORS = "= != < <= > >= starts_with in contains exists"


class Term:
    """A value that a node works out from a row. Comparing it gives a condition."""

    __array_ufunc__ = None  # So that numpy leaves `number < term` to us.
    __hash__ = object.__hash__

    def __init__(self, operand: Operand, path: Path) -> None:
        self._operand = operand
        self._path = path  # The field that errors name.

    def __eq__(self, other: object) -> Condition:  # type: ignore[override]
        return self.is_in([other])

    def __ne__(self, other: object) -> Condition:  # type: ignore[override]
        return ~self.is_in([other])

    def __lt__(self, other: object) -> Condition:
        return self._compare("<", other)

    def __le__(self, other: object) -> Condition:
        return self._compare("<=", other)

    def __gt__(self, other: object) -> Condition:
        return self._compare(">", other)

    def __ge__(self, other: object) -> Condition:
        return self._compare(">=", other)

    def between(self, low: object, high: object) -> Condition:
        """Both ends are included."""
        return (self >= low) & (self <= high)

    def is_in(self, values: Iterable[object]) -> Condition:
        """Equal to one of the values. As with `==`, a missing field equals None."""
        if not _is_flat(values):
            raise InvalidRequest(f"`in` takes a list of values for {quote(self._path)}")
        given = list(map(self._compared, islice(values, ALTERNATIVES_MAX + 1)))
        if isinstance(values, Set):  # Another process must repeat a write with the same bytes.
            given.sort(key=repr)
        right = tuple(map(_or_null, given))
        meets_null = any(each == _NULL or type(each) is Default for each in right)
        return Compare("=", _or_null(self._operand) if meets_null else self._operand, right)

    def starts_with(self, start: object) -> Condition:
        return self._compare("starts_with", start)

    def contains(self, part: object) -> Condition:
        """Of a list or set, that it has this element. Of text or bytes, that it has this part."""
        return self._compare("contains", part)

    def __add__(self, other: object) -> "Term":
        return Term(tree.Sum(self._operand, self._operand_of(other)), self._path)

    def __radd__(self, other: object) -> "Term":
        return self + other

    def __sub__(self, other: object) -> "Term":
        return Term(tree.Sum(self._operand, self._operand_of(other), True), self._path)

    def __rsub__(self, other: object) -> "Term":
        return Term(tree.Sum(self._operand_of(other), self._operand, True), self._path)

    def _misused(self, *other: object) -> NoReturn:
        raise TypeError(
            f"{quote(self._path)} is a field, not a condition: compare it or call one of its "
            'methods, and put each comparison in parentheses, as in (F("a") > 1) & F("b").exists()'
        )

    __bool__ = __iter__ = __contains__ = __invert__ = _misused
    __and__ = __rand__ = __or__ = __ror__ = _misused

    def _compare(self, operator: Operator, other: object) -> Condition:
        return Compare(operator, self._operand, (self._compared(other),))

    def _compared(self, other: object) -> Operand:
        if isinstance(number := native(other), float) and number != number:
            raise InvalidRequest(
                f"cannot compare {quote(self._path)} with NaN, which equals nothing: "
                "for a missing value, give None",
                "wrong_type",
            )
        return self._operand_of(other)

    def _operand_of(self, other: object) -> Operand:
        return other._operand if isinstance(other, Term) else Value.of(other, self._path)


class F(Term):
    """A field, by its exact name. `F("a")["b"][0]` is a path into it."""

    def __init__(self, name: str | Path) -> None:
        if not isinstance(name, str | Path):
            raise InvalidRequest(f"field names must be strings, not {reprlib.repr(name)}")
        path = name if isinstance(name, Path) else Path((str.__str__(name),))
        super().__init__(path, path)

    def __repr__(self) -> str:
        name, *rest = self._path.steps
        return f"F({name!r})" + "".join(f"[{step!r}]" for step in rest)

    def __getitem__(self, step: str | SupportsIndex) -> "F":
        exact = str.__str__(step) if isinstance(step, str) else index(step)
        return F(Path((*self._path.steps, exact)))

    def exists(self) -> Condition:
        """The row has it, even if it holds None."""
        return tree.Exists(self._path)

    def is_type(self, *types: str) -> Condition:
        """The types are those of keys, and "null", "bool", "list", "mapping" and "set"."""
        if not types or not all(isinstance(name, str) for name in types):
            raise InvalidRequest('is_type takes the names of types, such as "int" or "list"')
        return tree.IsType(self._path, types)

    def size(self) -> Term:
        """Its characters, bytes or elements."""
        return Term(tree.Size(self._path), self._path)

    def default(self, fallback: object) -> Term:
        """Its value, or the fallback where it is missing."""
        return Term(Default(self._path, self._operand_of(fallback)), self._path)


# In a string, "a.b" is the top-level field of that name if the row has one, or else the path.
Field: TypeAlias = str | F
Changes: TypeAlias = Mapping[str, Any] | Mapping[F, Any] | Mapping[Field, Any]
# A condition, or several that must all hold.
Where: TypeAlias = Condition | Iterable[Condition | tuple[Field, str, Any]]


def _is_flat(values: object) -> bool:
    """Whether going through it gives its values, and not its letters, keys or column names."""
    is_whole = isinstance(values, str | bytes | bytearray | Mapping)
    return isinstance(values, Iterable) and not is_whole and getattr(values, "ndim", 1) == 1


def _refuse_iterator(given: object, role: str) -> None:
    """A filter is read by each call that is given it, and an empty one lets every row through."""
    if isinstance(given, Iterator):
        raise InvalidRequest(
            f"{role} is a {type(given).__name__}, which is empty once it has been read: "
            "make it a list"
        )


def _or_null(operand: Operand) -> Operand:
    if isinstance(operand, Default):
        return Default(operand.path, _or_null(operand.fallback), operand.for_null)
    return Default(operand, _NULL) if isinstance(operand, Path) else operand


def path_of(field: object) -> Path:
    if isinstance(field, F):
        return field._path
    if not isinstance(field, str):
        raise InvalidRequest(f"a field must be a string or an F, not {reprlib.repr(field)}")
    return Path.parse(str.__str__(field))


def several(fields: Field | Iterable[Field], limit: int) -> list[Path]:
    """Up to one more than the limit, so that the caller can tell when it is passed."""
    is_one = isinstance(fields, Term) or not _is_flat(fields)
    return list(map(path_of, [fields] if is_one else islice(fields, limit + 1)))


def condition_of(where: Where | None, *more: Condition) -> Condition | None:
    if where is None or isinstance(where, Condition):
        parts = [] if where is None else [where]
    elif isinstance(where, str | Term | Mapping) or not isinstance(where, Iterable):
        raise InvalidRequest(
            '`where` must be a condition, such as F("stock") > 0, '
            f"or a list of (field, operator, value), not {reprlib.repr(where)}"
        )
    else:
        _refuse_iterator(where, "`where`")
        parts = list(map(_condition, islice(where, CONDITIONS_MAX + 1)))
    parts += more
    return tree.And(tuple(parts)) if len(parts) > 1 else next(iter(parts), None)


def _condition(item: object) -> Condition:
    if isinstance(item, Condition):
        return item
    match item:
        case (str() | F() as field, str(operator), value):
            if isinstance(field, str):
                refuse_elements(field)
            return comparison(F(path_of(field)), operator, value)
    raise InvalidRequest(f"a filter must be (field, operator, value), not {reprlib.repr(item)}")


def refuse_elements(text: str) -> None:
    """As the name of a field it would be missing, so that `!=` would match every row."""
    column = text.replace("[*]", EACH)
    if EACH in column and is_path(column):
        shown = reprlib.repr(text)
        raise InvalidRequest(
            f"{shown} names each element, which only an index does: use `contains`, "
            f"or a place such as [0]; for the field of that name, write F({shown})"
        )


def comparison(field: F, operator: str, value: object) -> Condition:
    match operator:
        case "=":
            return field == value
        case "!=":
            return field != value
        case "in":
            _refuse_iterator(value, f"the value of `in` for {quote(field._path)}")
            return field.is_in(value)  # type: ignore[arg-type]  # It checks.
        case "exists":
            if not isinstance(value, bool):
                raise InvalidRequest(f"exists takes True or False, not {reprlib.repr(value)}")
            return field.exists() if value else ~field.exists()
        case "<" | "<=" | ">" | ">=" | "starts_with" | "contains":
            return field._compare(operator, value)
    raise InvalidRequest(f"unknown operator {reprlib.repr(operator)}: use one of {_OPERATORS}")


class Amount:
    """A number from text, which is added as a decimal to a decimal, and otherwise as a float."""

    def __init__(self, *readings: object) -> None:
        self.readings = readings


def update_of(
    set: Changes | None = None,
    add: Changes | None = None,
    remove: Field | Iterable[Field] | None = None,
    append: Changes | None = None,
    discard: Changes | None = None,
    default: Changes | None = None,
    upsert: bool = False,
) -> tree.Update:
    actions: list[tree.Action] = []
    for path, value in _pairs("set", set):
        actions.append(tree.Set(path, F(path)._operand_of(value)))
    for path, value in _pairs("add", add):
        amounts = value.readings if isinstance(value, Amount) else (value,)
        actions.append(tree.Add(path, tuple([Value.of(amount, path) for amount in amounts])))
    for path, value in _pairs("append", append):
        items = F(path)._operand_of(value)
        if isinstance(items, Value) and type(items.decode()) is not list:
            raise InvalidRequest(f"append takes a list of items for {quote(path)}", "wrong_type")
        actions.append(tree.Set(path, tree.Append(Default(path, _NO_ITEMS, True), items)))
    for path, value in _pairs("discard", discard):
        actions.append(tree.Discard(path, Value.of(value, path)))
    for path, value in _pairs("default", default):
        actions.append(tree.Set(path, F(path).default(value)._operand))
    if isinstance(remove, Mapping):
        raise InvalidRequest(
            "`remove` is a list of fields, which go whole: to take elements out of a set, "
            "give `discard`"
        )
    if remove is not None:
        actions += map(tree.Remove, several(remove, ACTIONS_MAX))
    return tree.Update(tuple(actions), bool(upsert))


def _pairs(option: str, changes: Changes | None) -> Iterator[tuple[Path, Any]]:
    if changes is None:
        return
    if not hasattr(changes, "items"):  # `dict` would read ["id"] as {"i": "d"}.
        raise InvalidRequest(f"`{option}` is a mapping of fields to values")
    for field, value in islice(changes.items(), ACTIONS_MAX + 1):
        yield path_of(field), value
