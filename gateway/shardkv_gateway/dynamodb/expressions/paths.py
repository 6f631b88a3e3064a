"""Projections, and the rule that they share with updates: no path may contain another."""

from collections.abc import Iterable
from typing import Any

from shardkv_gateway.dynamodb.expressions.placeholders import Placeholders
from shardkv_gateway.dynamodb.expressions.syntax import Fault
from shardkv_proto.expressions.paths import Path, Steps


def projection(placeholders: Placeholders) -> list[Path] | None:
    paths: list[Path] | None = placeholders.run("ProjectionExpression", "projection", _apply)
    return paths


def _apply(operator: str, operands: list[Any]) -> Any:
    if not operator:
        check_apart(operands[0])
        return operands[0]
    return operands


def check_apart(paths: Iterable[Path]) -> None:
    whole: dict[Steps, Path] = {}
    parents: dict[Steps, Path] = {}  # With the first path that goes through each.
    for path in paths:
        steps = path.steps
        if other := whole.get(steps) or parents.get(steps):
            raise _clash("overlap", other, path)
        for length in range(1, len(steps)):
            if other := whole.get(steps[:length]):
                raise _clash("overlap", other, path)
            other = parents.setdefault(steps[:length], path)
            if type(other.steps[length]) is not type(steps[length]):
                raise _clash("conflict", other, path)
        whole[steps] = path


def _clash(verb: str, one: Path, two: Path) -> Fault:
    return Fault(
        f"Two document paths {verb} with each other; must remove or rewrite one of these paths; "
        f"path one: {show_path(one)}, path two: {show_path(two)}"
    )


def show_path(path: Path) -> str:
    return f"[{', '.join(step if isinstance(step, str) else f'[{step}]' for step in path.steps)}]"
