"""The paths that indexes take: those of filters, with `[]` for each element of a list or set."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from shardkv_proto.expressions.paths import MISSING, Path, Steps, child

EACH = "[]"
_PLACE = re.compile(r"(\[-?[0-9]*\])")


class NotAList(Exception):
    """Its message says what was found, and where."""


def is_path(text: str) -> bool:
    """Any other text is the name of a field."""
    return len(Path.parse(text.replace(EACH, "[0]")).steps) > 1


def may_meet(one: str, other: str) -> bool:
    """Whether two paths lead to one value, as `a[]` and `a[0]` do."""
    ours, theirs = _PLACE.split(one), _PLACE.split(other)
    return len(ours) == len(theirs) and all(
        a == b or EACH in (a, b) for a, b in zip(ours, theirs, strict=True)
    )


class ElementPath(NamedTuple):
    """`orders[].items[].sku` has the head `orders`, and the tails `items` and `sku`."""

    head: Path
    tails: tuple[Steps, ...]  # What follows each `[]`.
    lists: tuple[str, ...]  # What precedes each: `orders` and `orders[].items`.

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.split(EACH)
        tails = tuple(Path.parse("_" + part).steps[1:] for part in parts[1:])
        lists = tuple(EACH.join(parts[:count]) for count in range(1, len(parts)))
        return cls(Path.parse(parts[0]), tails, lists)

    def elements(self, row: Mapping[str, Any], most: int) -> Collection[Any]:
        """Those of the last list. It stops at any list that has more than `most`."""
        found = _as_list(self.head.read(row), self.lists[0])
        for steps, name in zip(self.tails, self.lists[1:], strict=False):
            if len(found) > most:
                break
            found = [each for outer in found for each in _as_list(_follow(outer, steps), name)]
        return found

    def below(self, elements: Collection[Any]) -> Collection[Any]:
        """The value that each element gives, or None."""
        steps = self.tails[-1]
        return [_follow(element, steps) for element in elements] if steps else elements


def _follow(value: Any, steps: Steps) -> Any:
    for step in steps:
        value = child(value, step)
    return None if value is MISSING else value


def _as_list(value: Any, name: str) -> Collection[Any]:
    if isinstance(value, list | set):
        return value
    if value is None or value is MISSING:
        return ()
    raise NotAList(f"in field {name!r}, not {type(value).__name__} ({reprlib.repr(value)})")
