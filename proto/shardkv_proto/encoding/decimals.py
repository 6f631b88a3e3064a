"""Exact decimals. Nothing here rounds, or heeds the calling thread's decimal context."""

from decimal import (
    Context,
    Decimal,
    DecimalException,
    Inexact,
    InvalidOperation,
    Overflow,
    Subnormal,
)

DIGITS_MAX = 38
EXPONENT_MIN, EXPONENT_MAX = -999, 999  # Of the first digit.
LIMITS = f"a decimal has up to {DIGITS_MAX} digits, and an exponent within ±{EXPONENT_MAX}"

EXACT = Context(
    prec=DIGITS_MAX,
    Emin=EXPONENT_MIN,
    Emax=EXPONENT_MAX,
    capitals=1,
    clamp=0,
    traps=[Inexact, InvalidOperation, Overflow, Subnormal],
)


def exact_decimal(value: Decimal | int | str) -> Decimal:
    """With its trailing zeros, as far as they fit. Raises ValueError rather than change it."""
    try:
        if (number := EXACT.create_decimal(value)).is_finite():
            return number
    except DecimalException:
        pass
    raise ValueError(LIMITS)


def normal_decimal(value: Decimal | int | str) -> Decimal:
    """The one spelling of a number: `1.50` is `1.5`, `1E+2` is `100` and `-0` is `0`."""
    number = EXACT.normalize(exact_decimal(value))
    is_whole = number == int(number)
    return exact_decimal(int(number)) if is_whole and number.adjusted() < DIGITS_MAX else number


def as_printed(number: int | float | Decimal) -> int | Decimal:
    """What a number counts as beside a decimal, so that the float 19.9 equals `Decimal("19.90")`.

    A whole float within the range of ints keeps every digit, as it does beside an int.
    """
    if not isinstance(number, float):
        return number
    return int(number) if number.is_integer() and abs(number) <= 2**63 else Decimal(repr(number))
