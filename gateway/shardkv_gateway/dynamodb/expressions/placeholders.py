"""A request's names and values, and running its expressions with them."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardkv_gateway.dynamodb.errors import ApiError, invalid, not_served
from shardkv_gateway.dynamodb.expressions.syntax import Apply, Fault, Start, parse
from shardkv_gateway.dynamodb.values import check_name, read_value, tag_of
from shardkv_proto.expressions.paths import Path, Step, Steps
from shardkv_proto.expressions.tree import Value
from shardkv_proto.limits import EXPRESSION_BYTES_MAX

_KEY_BYTES_MAX = 255
_KEYS_MAX = 5_000  # More than a request's expressions have room to use.
_USED_BYTES_MAX = 4 * EXPRESSION_BYTES_MAX  # A short text can name a large value a thousand times.
_WORD = re.compile(r"[a-zA-Z0-9_]+")


class Constant(NamedTuple):
    value: Any
    node: Value

    @classmethod
    def of(cls, value: Any) -> "Constant":
        return cls(value, Value.of(value, "an expression"))

    @property
    def tag(self) -> str:
        return tag_of(self.value)


class Placeholders:
    """Each one that is given must be used, and each that is used must be given."""

    def __init__(
        self,
        names: Mapping[str, str] | None,
        values: Mapping[str, Any] | None,
        texts: Mapping[str, str | None],
    ) -> None:
        """`texts` has each expression that the operation takes, by the name of its parameter."""
        self._texts = texts
        self._used: set[str] = set()
        self._used_bytes = 0
        self.paths: dict[str, list[Path]] = {}  # By parameter: those that it names.
        given = [parameter for parameter, text in texts.items() if text is not None]
        if names is not None and not given:
            raise invalid("ExpressionAttributeNames can only be specified when using expressions")
        if values is not None and given in ([], ["ProjectionExpression"]):
            absent = [parameter for parameter in texts if parameter != "ProjectionExpression"]
            raise invalid(
                "ExpressionAttributeValues can only be specified when using expressions: "
                f"{' and '.join(absent)} {'are' if len(absent) > 1 else 'is'} null"
            )
        self._names = _read("ExpressionAttributeNames", "#", names, _name)
        self._values = _read("ExpressionAttributeValues", ":", values, _constant)

    def run(self, parameter: str, start: Start, apply: Callable[[str, list[Any]], Any]) -> Any:
        """The result of an expression, or None if there is none.

        `apply` gets paths, constants and its own results. Its last call is with the operator "".
        """
        text = self._texts[parameter]
        if text is None:
            return None
        stack: list[Any] = []
        paths = self.paths[parameter] = []
        try:
            for instruction in parse(start, text):
                if isinstance(instruction, Apply):
                    operator, count = instruction
                    stack[-count:] = [apply(operator, stack[-count:])]
                elif isinstance(instruction, str):
                    stack.append(self._value(instruction))
                else:
                    stack.append(path := self._path(instruction))
                    paths.append(path)
            return apply("", stack)
        except Fault as fault:
            raise invalid(f"Invalid {parameter}: {fault}") from None

    def check_all_used(self) -> None:
        if len(self._used) == len(self._names) + len(self._values):
            return
        for what, given in ("Names", self._names), ("Values", self._values):
            if unused := [key for key in given if key not in self._used]:
                raise invalid(
                    f"Value provided in ExpressionAttribute{what} unused in expressions: "
                    f"keys: {{{', '.join(unused)}}}"
                )

    def _value(self, key: str) -> Constant:
        if key not in self._values:
            raise Fault(
                "An expression attribute value used in expression is not defined; "
                f"attribute value: {key}"
            )
        constant: Constant = self._values[key]
        self._used.add(key)
        self._used_bytes += len(constant.node.encoded)
        if self._used_bytes > _USED_BYTES_MAX:
            raise not_served("expressions whose values, counted at each use, are over 4 MiB")
        return constant

    def _path(self, steps: Steps) -> Path:
        return Path(tuple(map(self._step, steps)))

    def _step(self, step: Step) -> Step:
        if not (isinstance(step, str) and step[0] == "#"):
            return step
        if step not in self._names:
            raise Fault(
                "An expression attribute name used in the document path is not defined; "
                f"attribute name: {step}"
            )
        self._used.add(step)
        name: str = self._names[step]
        return name


def _read(
    parameter: str, mark: str, given: Mapping[str, Any] | None, read: Callable[[Any], Any]
) -> dict[str, Any]:
    if given is None:
        return {}
    if not given:
        raise invalid(f"{parameter} must not be empty")
    if len(given) > _KEYS_MAX:
        raise invalid(f"{parameter} exceeds max size")
    found = {}
    for key, each in given.items():
        if not (key.startswith(mark) and _WORD.fullmatch(key, 1)):
            raise invalid(f'{parameter} contains invalid key: Syntax error; key: "{key}"')
        if len(key) > _KEY_BYTES_MAX:
            raise invalid(
                f"{parameter} contains invalid key: The expression attribute map contains a key "
                f"that is too long; size of key: {len(key)}"
            )
        try:
            found[key] = read(each)
        except ApiError as error:
            if error.kind != "ValidationException":
                raise
            raise invalid(f"{parameter} contains invalid value: {error} for key {key}") from None
    return found


def _name(name: str) -> str:
    if not name:
        raise invalid("Empty attribute name")
    check_name(name)
    return name


def _constant(value: Any) -> Constant:
    return Constant.of(read_value(value))


def node_of(operand: Any) -> Any:
    return operand.node if isinstance(operand, Constant) else operand


def wrong_type(operator: str, tag: str) -> Fault:
    return Fault(
        "Incorrect operand type for operator or function; "
        f"operator or function: {operator}, operand type: {tag}"
    )


def require_path(operator: str, operand: Any) -> Path:
    if not isinstance(operand, Path):
        raise Fault(
            f"Operator or function requires a document path; operator or function: {operator}"
        )
    return operand
