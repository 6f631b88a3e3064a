"""The nodes of the tree. Each is a MessagePack array that starts with its name in lower case."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, wraps
from typing import Annotated, Any, Literal, NoReturn, Self, TypeAlias, TypeVar, cast

from msgspec import Meta, Struct
from msgspec.msgpack import Decoder, encode

from shardkv_proto.encoding.rows import decode_value, encode_value
from shardkv_proto.errors import UNDECODABLE, InvalidRequest
from shardkv_proto.expressions.paths import Path
from shardkv_proto.limits import (
    ACTIONS_MAX,
    ALTERNATIVES_MAX,
    CONDITIONS_MAX,
    EXPRESSION_BYTES_MAX,
    EXPRESSION_DEPTH_MAX,
    FILTER_CONDITIONS_MAX,
)

T = TypeVar("T")

Operator: TypeAlias = Literal["=", "<", "<=", ">", ">=", "starts_with", "contains"]


class _Node(Struct, frozen=True, array_like=True, tag=str.lower):
    """With `gc=False`, freeing a very deep tree would overflow the C stack."""


class Value(_Node, frozen=True):
    encoded: bytes  # As in a row.

    @classmethod
    def of(cls, value: object, field: object) -> Self:
        """A value that no row could hold is refused in the name of `field`."""
        return cls(encode_value(value, str(field)))

    def decode(self) -> Any:
        return decode_value(self.encoded)


class Size(_Node, frozen=True):
    """The characters, bytes or elements at a path."""

    path: Path
    utf16: bool = False  # A text is counted in the code units of that encoding.


class Default(_Node, frozen=True):
    """The value at a path, or the fallback if it is missing or, with `for_null`, null."""

    path: Path
    fallback: "Operand"
    for_null: bool = False


class Sum(_Node, frozen=True):
    """With `exponents`, any two numbers are added as decimals. The total is an int if it is whole
    and fits, and is refused unless the exponent of its first digit lies within them.
    """

    left: "Operand"
    right: "Operand"
    subtracts: bool = False
    exponents: tuple[int, int] | None = None


class Append(_Node, frozen=True):
    """One list after another. Only an update has it."""

    left: "Operand"
    right: "Operand"


Operand: TypeAlias = Path | Value | Size | Default | Sum | Append


class _Condition(_Node, frozen=True):
    def __and__(self, other: "Condition") -> "And":
        return And((*self._parts(And), *_checked(other)._parts(And)))

    def __or__(self, other: "Condition") -> "Or":
        return Or((*self._parts(Or), *_checked(other)._parts(Or)))

    def __invert__(self) -> "Condition":
        return self.condition if isinstance(self, Not) else Not(cast(Condition, self))

    def __bool__(self) -> NoReturn:
        """Or `a and b` would quietly be `b`, and so would `low < x < high` be its second half."""
        raise TypeError(
            "a condition is neither true nor false here: join conditions with &, | and ~, "
            "each in parentheses, in place of and, or, not, in and chained comparisons"
        )

    def _parts(self, kind: "type[And | Or]") -> "tuple[Condition, ...]":
        return self.conditions if isinstance(self, kind) else (cast(Condition, self),)


def _checked(other: object) -> _Condition:
    if not isinstance(other, _Condition):
        raise TypeError(f"& and | join two conditions, not a condition and {type(other).__name__}")
    return other


class Compare(_Condition, frozen=True):
    """Holds if it does for any of the alternatives on the right. So `in` is "=" with several."""

    operator: Operator
    left: Operand
    right: Annotated[tuple[Operand, ...], Meta(max_length=ALTERNATIVES_MAX)]


class Exists(_Condition, frozen=True):
    path: Path


class IsType(_Condition, frozen=True):
    path: Path
    # See `comparisons.TYPES`.
    types: Annotated[tuple[str, ...], Meta(max_length=FILTER_CONDITIONS_MAX)]


class IsSetOf(_Condition, frozen=True):
    """A set with elements of this type. Ints, floats and decimals count as one."""

    path: Path
    element: str


class And(_Condition, frozen=True):
    conditions: "Annotated[tuple[Condition, ...], Meta(max_length=CONDITIONS_MAX)]"


class Or(_Condition, frozen=True):
    conditions: "Annotated[tuple[Condition, ...], Meta(max_length=CONDITIONS_MAX)]"


class Not(_Condition, frozen=True):
    condition: "Condition"


class Cases(_Condition, frozen=True):
    """The result beside the first of the conditions that holds, as SQL's CASE.

    A formula of n tests, however deeply it nests, takes no more than log n levels of these.
    """

    cases: "Annotated[tuple[tuple[Condition, bool], ...], Meta(max_length=CONDITIONS_MAX)]"
    otherwise: bool


Condition: TypeAlias = Compare | Exists | IsType | IsSetOf | And | Or | Not | Cases


class Set(_Node, frozen=True):
    """A place past the end of a list is its new last place."""

    path: Path
    operand: Operand


class Add(_Node, frozen=True):
    """Adds the first of the amounts that suits: a number to a number, or a set to a set.

    A field that is missing or, with `for_null`, null becomes the first.
    """

    path: Path
    amounts: Annotated[tuple[Value, ...], Meta(min_length=1, max_length=2)]
    for_null: bool = True


class Discard(_Node, frozen=True):
    path: Path
    elements: Value
    keeps_empty: bool = True  # Or a set that is left empty is removed.
    for_null: bool = True  # Or a null is refused, as any other value that is no set.


class Remove(_Node, frozen=True):
    path: Path


Action: TypeAlias = Set | Add | Discard | Remove


class Update(_Node, frozen=True):
    """Every action reads the row as it was before any of them."""

    actions: Annotated[tuple[Action, ...], Meta(max_length=ACTIONS_MAX)]
    upsert: bool = False
    makes_parents: bool = True  # Or the parent of every path must be there, even for a removal.


def walk(
    root: Condition | Operand, depth_max: int = EXPRESSION_DEPTH_MAX
) -> Iterator[Condition | Operand]:
    """Every node, without recursion. Refuses a tree that is too deep."""
    stack = [(root, 1)]
    while stack:
        node, depth = stack.pop()
        if depth > depth_max:
            raise InvalidRequest(
                f"the expression is past the nesting limit of {depth_max}", "too_large"
            )
        yield node
        stack += [(each, depth + 1) for each in reversed(_children(node))]


def _children(node: Condition | Operand) -> tuple[Condition | Operand, ...]:
    match node:
        case Path() | Value():
            return ()
        case Compare(_, left, right):
            return left, *right
        case And(conditions) | Or(conditions):
            return conditions
        case Cases(cases):
            return tuple(condition for condition, _ in cases)
        case Not(condition):
            return (condition,)
        case Sum(left, right) | Append(left, right):
            return left, right
        case Default(path, fallback):
            return path, fallback
        case _:
            return (node.path,)


def encode_tree(tree: Condition | Update | Sequence[Path]) -> bytes:
    try:
        return _sized(encode(tree))
    except (UnicodeEncodeError, OverflowError) as error:
        raise InvalidRequest(f"a path cannot be sent: {error}") from None


def decode_tree(decoder: "Decoder[T]", encoded: bytes) -> T:
    try:
        return decoder.decode(_sized(encoded))
    except UNDECODABLE as error:
        raise InvalidRequest(f"the expression is malformed, or too large: {error}") from None


def _sized(encoded: bytes) -> bytes:
    if len(encoded) > EXPRESSION_BYTES_MAX:
        raise InvalidRequest(
            f"the expression is {len(encoded):,} bytes encoded; the limit is 1 MiB", "too_large"
        )
    return encoded


def remembering(read: Callable[[bytes], T]) -> Callable[[bytes], T]:
    """The writes to a busy row bring the same few bytes again and again."""
    cached = lru_cache(maxsize=256)(read)
    return wraps(read)(lambda encoded: (cached if len(encoded) <= 500 else read)(encoded))
