"""Sizes in bytes, and rates in bytes a second, as people write them."""

import re
from decimal import Decimal

import click

_PREFIXES = "KMGT"


class Size(click.ParamType):  # type: ignore[type-arg]  # Generic only in recent releases of click.
    """A KB is 1,000 bytes and a KiB 1,024, and so on upward."""

    name = "size"
    examples = "64MB or 1.5GB"
    per = ""  # What may follow the unit.

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = value.upper().removesuffix(self.per)
        match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])(I)?)?B?", text)
        power = _PREFIXES.index(match[2]) + 1 if match and match[2] else 0
        size = int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
        if not 0 < size < 1 << 63:
            self.fail(f"{value!r} is not a {self.name}, such as {self.examples}.", param, ctx)
        return size


class Rate(Size):
    name = "rate"
    examples = "32MB/s or 500kB/s"
    per = "/S"


def format_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES))
    return f"{size / 1000**power:.1f} {_PREFIXES[power - 1]}B" if power else f"{size} B"
