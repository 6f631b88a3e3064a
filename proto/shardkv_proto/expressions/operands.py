"""Working out the value of an operand."""

import math
from collections.abc import Callable
from decimal import Decimal, DecimalException
from functools import partial
from typing import Any, assert_never

from shardkv_proto.encoding.decimals import EXACT, LIMITS, as_printed, normal_decimal
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.comparisons import NUMBERS, type_name
from shardkv_proto.expressions.paths import MISSING, Path, Reader
from shardkv_proto.expressions.tree import Append, Default, Operand, Size, Sum, Value
from shardkv_proto.limits import INT_MAX, INT_MIN

_SIZED = (str, bytes, list, dict, set)


def reader(
    operand: Operand,
    of_path: Callable[[Path], Reader] = Path.reader,
    decode: Callable[[Value], Any] = Value.decode,
    is_compared: bool = False,
) -> Reader:
    """It gives MISSING where there is no value, and raises where values cannot be combined.

    A sum that `is_compared` is never stored, so it may mix a float with a decimal.
    """
    inner = partial(reader, of_path=of_path, decode=decode, is_compared=is_compared)
    match operand:
        case Path():
            return of_path(operand)
        case Value():
            constant = decode(operand)
            return lambda row: constant
        case Size(path, utf16):
            read = path.reader()
            if utf16:
                return lambda row: utf16_size(read(row))
            return lambda row: len(value) if type(value := read(row)) in _SIZED else MISSING
        case Default(path, fallback, for_null):
            read, otherwise = of_path(path), inner(fallback)
            absent = None if for_null else MISSING
            return lambda row: (
                otherwise(row) if (value := read(row)) is MISSING or value is absent else value
            )
        case Sum(left, right, subtracts, exponents):
            first, second = inner(left), inner(right)
            if exponents:
                return lambda row: _add_exactly(first(row), second(row), subtracts, exponents)
            total = _add_mixed if is_compared else add
            return lambda row: total(first(row), second(row), subtracts)
        case Append(left, right):
            first, second = inner(left), inner(right)
            return lambda row: _append(first(row), second(row))
    assert_never(operand)


def utf16_size(value: Any) -> Any:
    if type(value) is str and not value.isascii():
        return len(value.encode("utf-16-le")) // 2
    return len(value) if type(value) in _SIZED else MISSING


def can_add(left: object, right: object) -> bool:
    """A float has been rounded already, so it is kept from a decimal."""
    kinds = {type(left), type(right)}
    return kinds <= NUMBERS and kinds != {float, Decimal}


def add(left: Any, right: Any, subtracts: bool = False) -> Any:
    if not can_add(left, right):
        raise mismatch("take {} from {}" if subtracts else "add {} to {}", right, left)
    if Decimal in (type(left), type(right)):
        try:
            return (EXACT.subtract if subtracts else EXACT.add)(left, right)
        except DecimalException:
            raise InvalidRequest(f"the sum would be inexact: {LIMITS}", "out_of_range") from None
    total = left - right if subtracts else left + right
    if type(total) is int and not INT_MIN <= total <= INT_MAX:
        raise InvalidRequest("the sum is an integer that does not fit 64 bits", "out_of_range")
    if math.isinf(total) and math.isfinite(left) and math.isfinite(right):
        raise InvalidRequest("the sum overflows a float", "out_of_range")
    return total


def _add_mixed(left: Any, right: Any, subtracts: bool = False) -> Any:
    """Beside a decimal a float is what it prints as, just as when the two are compared."""
    if {type(left), type(right)} == {float, Decimal} and all(map(math.isfinite, (left, right))):
        left, right = as_printed(left), as_printed(right)
    return add(left, right, subtracts)


def _add_exactly(left: Any, right: Any, subtracts: bool, exponents: tuple[int, int]) -> Any:
    terms = [Decimal(as_printed(e)) if type(e) in NUMBERS else e for e in (left, right)]
    if not (total := add(terms[0], terms[1], subtracts)).is_finite():
        raise InvalidRequest("the sum is no finite number", "wrong_type")
    if total and total.adjusted() < exponents[0]:
        raise InvalidRequest("the sum is too close to zero", "underflow")
    if total and total.adjusted() > exponents[1]:
        raise InvalidRequest("the sum is too far from zero", "overflow")
    is_int = INT_MIN <= total <= INT_MAX and total == int(total)
    return int(total) if is_int else normal_decimal(total)


def _append(left: Any, right: Any) -> Any:
    if type(left) is not list or type(right) is not list:
        raise mismatch("append {} to {}", right, left)
    return left + right


def mismatch(attempt: str, *values: object) -> InvalidRequest:
    names = ["a missing field" if value is MISSING else type_name(value) for value in values]
    code = "missing" if any(value is MISSING for value in values) else "wrong_type"
    return InvalidRequest(f"cannot {attempt.format(*names)}", code)
