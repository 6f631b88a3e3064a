"""Where a value lies in a row."""

import re
import reprlib
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Annotated, Any, Self, TypeAlias

from msgspec import Meta, Struct

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import PATH_STEPS_MAX

Step: TypeAlias = str | int  # A name in a mapping, or a place in a list, from its end if negative.
Steps: TypeAlias = tuple[Step, ...]
Reader: TypeAlias = Callable[[Mapping[str, Any]], Any]

MISSING: Any = object()  # What is read where there is no value. Null is a value.

_NAME = r"[^.\[\]]+"
_STEP = re.compile(rf"\.?({_NAME})|\[(-?[0-9]{{1,9}})\]")
_NESTED = re.compile(rf"{_NAME}(?:\.{_NAME}|\[-?[0-9]{{1,9}}\])+")


class Path(Struct, frozen=True, array_like=True, tag="path", gc=False):
    """With a `name`, it is that top-level field, unless only the steps lead into the row.

    So the text `a.b` serves both a row with the field "a.b" and a row with the mapping `a`.
    """

    steps: Annotated[Steps, Meta(min_length=1, max_length=PATH_STEPS_MAX)]
    name: str = ""

    def __post_init__(self) -> None:
        if len(self.steps) > PATH_STEPS_MAX:
            raise InvalidRequest(
                f"the path {quote(self)} is past the limit of {PATH_STEPS_MAX} steps"
            )
        if type(self.steps[0]) is not str or (self.name and len(self.steps) == 1):
            raise InvalidRequest("a path starts with the name of a field")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Any text is a path: what is not of the form `a.b[0]` is the name of a field."""
        if not _NESTED.fullmatch(text):
            return cls((text,))
        return cls(tuple(name or int(place) for name, place in _STEP.findall(text)), text)

    def __str__(self) -> str:
        return self.name or spell(self.steps)

    def steps_in(self, row: Mapping[str, Any]) -> Steps:
        if not self.name:
            return self.steps
        first, second = self.steps[:2]
        leads_in = type(row.get(str(first))) is (dict if type(second) is str else list)
        return self.steps if leads_in and self.name not in row else (self.name,)

    def read(self, row: Mapping[str, Any]) -> Any:
        """The value, or MISSING."""
        first, *rest = self.steps_in(row)
        value = row.get(str(first), MISSING)
        for step in rest:
            if (value := child(value, step)) is MISSING:
                break
        return value

    def reader(self) -> Reader:
        """As `read`, and quicker for many rows."""
        return self.read if len(self.steps) > 1 else methodcaller("get", self.steps[0], MISSING)

    def locate(self, row: Mapping[str, Any]) -> tuple[Steps, Any]:
        """Its steps in this row, with places counted from the start, and the value or MISSING."""
        steps = self.steps_in(row)
        found, value = [steps[0]], row.get(str(steps[0]), MISSING)
        for step in steps[1:]:
            parent, value = value, child(value, step)
            found.append(step % len(parent) if type(step) is int and value is not MISSING else step)
        return tuple(found), value


def child(value: Any, step: Step) -> Any:
    if isinstance(step, str):
        return value.get(step, MISSING) if type(value) is dict else MISSING
    return value[step] if type(value) is list and -len(value) <= step < len(value) else MISSING


def spell(steps: Steps) -> str:
    return "".join(f".{step}" if isinstance(step, str) else f"[{step}]" for step in steps)[1:]


def quote(path: Path | Steps) -> str:
    """For a message."""
    return _short.repr(str(path) if isinstance(path, Path) else spell(path))


_short = reprlib.Repr()
_short.maxstring = 100
