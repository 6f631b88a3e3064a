"""A condition as parts that are joined by `and` or by `or`, with `not` moved inside them."""

from shardkv_proto.expressions.tree import And, Cases, Condition, Not, Or


def junction(condition: Condition) -> And | Or | None:
    """The same condition, with no part of its own kind. None for one test, or its negation."""
    joined = _opened(condition)
    if not isinstance(joined, And | Or):
        return None
    parts, left = [], list(reversed(joined.conditions))
    while left:
        part = _opened(left.pop())
        if isinstance(part, And | Or) and type(part) is type(joined):
            left += reversed(part.conditions)
        else:
            parts.append(part)
    return type(joined)(tuple(parts))


def _opened(condition: Condition) -> Condition:
    """An `And`, an `Or`, a test, or `Not` of a test."""
    match condition:
        case Not(Not(inner)):
            return And((inner,))
        case Not(And(parts)):
            return Or(tuple(~part for part in parts))
        case Not(Or(parts)):
            return And(tuple(~part for part in parts))
        case Not(Cases(cases, otherwise)):
            return _opened(Cases(tuple((test, not then) for test, then in cases), not otherwise))
        case Cases((), otherwise):
            return And(()) if otherwise else Or(())
        case Cases(((test, then), *others), otherwise):
            rest: Condition = Cases(tuple(others), otherwise)
            if len(others) == 1 and others[0][1] != otherwise:
                rest = ~others[0][0] if otherwise else others[0][0]
            return Or((test, rest)) if then else And((~test, rest))
    return condition
