"""Expressions, compiled and then evaluated as a node would, from their bytes."""

import re
from decimal import Decimal
from random import Random

import pytest

from shardkv_gateway.dynamodb.errors import ApiError, translated
from shardkv_gateway.dynamodb.expressions import conditions, keys, paths, updates
from shardkv_gateway.dynamodb.expressions.placeholders import Placeholders
from shardkv_gateway.dynamodb.expressions.syntax import EXPRESSION_BYTES_MAX, OPERATORS_MAX
from shardkv_proto.encoding.rows import decode_fields, encode_fields
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import compile_where, encode_where
from shardkv_proto.expressions.updates import apply_update, decode_update, encode_update
from tests.dynamodb.plain import wire

SCHEMA = Schema.parse(hash="pk:str")
ROW = {
    "n": 5,
    "d": Decimal("0.5"),
    "f": 0.25,
    "s": "a😀",
    "t": True,
    "u": False,
    "z": None,
    "l": [1, "x", {"k": 2}],
    "m": {"k": [7]},
    "ss": {"a", "b"},
    "ns": {1, 2},
    "a.b": 1,
    "big": 2**63 - 1,
}
VALUES = wire(
    {
        "one": 1,
        "three": 3,
        "five": Decimal("5.0"),
        "half": Decimal("0.5"),
        "t": True,
        "a": "a",
        "z": None,
        "l": [9],
        "m": {"k": 2},
        "ss": {"b", "a"},
        "ns": {2, 3},
        "huge": Decimal("9E+125"),
        "SS": "SS",
        "NULL": "NULL",
    }
)
NAMES = {"dotted": "a.b"}


def placeholders(parameter, text):
    names = {f"#{name}": NAMES[name] for name in re.findall(r"#(\w+)", text) if name in NAMES}
    values = {f":{name}": VALUES[name] for name in re.findall(r":(\w+)", text) if name in VALUES}
    return Placeholders(names or None, values or None, {parameter: text})


def holds(text, row=ROW):
    tree = conditions.condition(placeholders("ConditionExpression", text), "ConditionExpression")
    return compile_where(encode_where(tree))(row)


def changes(text):
    """The attributes that an update changes. Those that it removes are `...`."""
    encoded = encode_update(SCHEMA, updates.update(placeholders("UpdateExpression", text)))
    try:
        row = apply_update(decode_update(SCHEMA, encoded), decode_fields(encode_fields(ROW)))
    except InvalidRequest as error:
        raise translated(error) from None
    return {name: new for name in ROW | row if (new := row.get(name, ...)) != ROW.get(name, ...)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n = :five and :one < n AND f < :half", True),
        ("absent <> :one AND NOT absent = :z AND z = :z", True),
        ("n < :a OR n >= :a OR t = :one OR u < t", False),
        ("n = :one AND n = :one OR n = :five", True),
        ("n = :one AND (n = :one OR n = :five)", False),
        ("NOT n = :five AND n = :one", False),
        ("n BETWEEN :one AND :five AND d between f and n", True),
        ("n IN (:one, d, :five) AND NOT (d IN (:one))", True),
        ("size(s) = :three AND size(l) = :three AND size(:ss) > :one", True),
        ("size(n) >= :one OR size(absent) >= :one", False),
        ("contains(l, :m) AND contains(ss, :a) AND contains(s, :a) AND contains(ns, l[0])", True),
        ("contains(ss, :ss) OR begins_with(n, :a)", False),
        ("ss = :ss AND l[2] = :m AND (l[2].k) > :one", True),
        ("#dotted = :one AND attribute_not_exists(a.b) AND (attribute_exists(z))", True),
        (
            "attribute_type(ss, :SS) AND attribute_type(z, :NULL) AND NOT attribute_type(ns,:SS)",
            True,
        ),
        ("andy <> ornate AND index_1 <> :one", True),
    ],
)
def test_conditions(text, expected):
    assert holds(text) is expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "can not be empty"),
        ("n", 'token: "<EOF>", near: "n"'),
        ("n = = :one", 'token: "=", near: "= = :one"'),
        ("_n = :one", 'token: "_", near: "_n"'),
        ("n + :one = :five", 'token: "+"'),
        ("m.Name = :one", "reserved keyword: Name"),
        ("((n = :one))", "redundant parentheses"),
        ("(" * 2_000 + "n = :one" + ")" * 2_000, "redundant parentheses"),
        ("n = :one" + " " * EXPRESSION_BYTES_MAX, "expression size: 4104"),
        ("a" + ".a" * 32 + " = :one", "too many nesting levels"),
        ("l[99999999999999999999] = :one", "not within the allowable range"),
        ("SIZE(n) = :one", "Invalid function name; function: SIZE"),
        ("if_not_exists(n, :one) = :one", "not allowed in a condition expression"),
        ("size(n)", "not allowed to be used this way in an expression; function: size"),
        ("contains(s, :a) = :t", "this way in an expression; function: contains"),
        ("contains(s)", "number of operands: 1"),
        ("attribute_exists(:a)", "requires a document path"),
        ("attribute_type(n, :a)", "Invalid attribute type name found; type: a"),
        ("begins_with(s, :one)", "begins_with, operand type: N"),
        ("n < :l", "<, operand type: L"),
        ("n = n", "must be distinct"),
        ("n BETWEEN :five AND :one", "lower bound operand: AttributeValue: {N:5}"),
        ("n BETWEEN :one AND :a", "same data type"),
        (f"n IN ({','.join([':a'] * 101)})", "number of operands: 101"),
        ("a<b OR " * 150 + "a<b", "too many operators; operator count: 301"),
        ("#x = :one", "attribute name: #x"),
        ("n = :x", "attribute value: :x"),
    ],
    ids=lambda each: each[:30],
)
def test_a_bad_condition_is_refused(text, message):
    with pytest.raises(ApiError, match=f"^Invalid ConditionExpression: .*{re.escape(message)}"):
        holds(text)


def test_any_formula_means_what_it_does_in_python():
    random = Random(0)

    def formula(tests):
        if tests == 1:
            return random.choice(["n > :one", "n < :one"])
        left = random.choice([1, tests - 1, random.randrange(1, tests)])
        joined = f"({formula(left)} {random.choice(['and', 'or'])} {formula(tests - left)})"
        return f"not {joined}" if random.random() < 0.3 else joined

    for text in (formula(random.randrange(1, 30)) for _ in range(200)):
        assert holds(text) is eval(text.replace(":one", "1"), {"n": 5}), text


def longest(before, core, after="", operators=2):
    """`before` has so many operators, and `core` one."""
    times = (EXPRESSION_BYTES_MAX - len(core)) // len(before + after)
    times = min(times, (OPERATORS_MAX - 1) // operators)
    return before * times + core + after * times


@pytest.mark.parametrize(
    "text",
    [
        longest("a<b OR ", "d<n"),
        longest("a=b OR(d<n AND(", "d<n", "))", operators=4),
        longest("NOT(NOT(", "d<n", "))"),
        longest(f"a IN({','.join('b' * 100)})OR ", "d<n"),
        longest(f"a IN({','.join([':a'] * 100)})OR ", "d<n"),
        longest(f"a IN({','.join(['size(s)'] * 50)})OR ", "d<n", operators=52),
        longest("contains(a,b)OR ", "d<n"),
    ],
    ids=lambda text: text[:12],
)
def test_the_longest_conditions_work(text):
    assert holds(text)
    assert not holds(text, ROW | {"d": 9})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SET n = d, d = n", {"n": Decimal("0.5"), "d": 5}),
        ("set big = big + :one, f = (f - :half)", {"big": 2**63, "f": Decimal("-0.25")}),
        ("SET c = if_not_exists(c, :one) + n, z = if_not_exists(z, :a)", {"c": 6}),
        ("SET l = list_append(:l, list_append(m.k, :l))", {"l": [9, 7, 9]}),
        ("SET l[9] = :a, l[7] = :one REMOVE l[0], l[2], l[20]", {"l": ["x", 1, "a"]}),
        ("REMOVE z, absent, m.absent ADD n :half, c :one", {"z": ..., "n": Decimal("5.5"), "c": 1}),
        ("ADD ns :ns, c :ss DELETE ss :ss, e :ss", {"ns": {1, 2, 3}, "c": {"a", "b"}, "ss": ...}),
        ("SET #dotted = :a", {"a.b": "a"}),
        ("SET c = " + "if_not_exists(c," * 235 + ":a" + ")" * 235, {"c": "a"}),
        ("SET c = " + "list_append(" * 250 + ":l" + ",:l)" * 250, {"c": [9] * 251}),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_updates(text, expected):
    assert changes(text) == expected


def test_a_whole_sum_is_stored_as_an_int():
    assert type(changes("ADD d :half")["d"]) is int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SET a = :a SET b = :a", 'The "SET" section can only be used once'),
        ("SET m.k = :a REMOVE m", "overlap with each other; .* path one: .m, k., path two: .m."),
        ("SET m.k = :a, m[0] = :a", "conflict with each other"),
        ("SET m" + ".k" * 31 + " = :l", "Nesting Levels"),
        ("SET n = n + :one + :one", "Syntax error"),
        ("SET " + ",".join(f"a{n}=n+d" for n in range(301)), "operator count: 301"),
        ("SET n = size(l)", "not allowed in an update expression"),
        ("SET n = n + :a", r"operator or function: \+, operand type: S"),
        ("ADD l :l", "operator: ADD, operand type: LIST"),
        ("DELETE n :one", "operator: DELETE, operand type: NUMBER"),
        ("SET a = absent", "attribute that does not exist in the item"),
        ("SET a = list_append(absent, :l)", "attribute that does not exist in the item"),
        ("SET absent.k = :a", "path provided in the update expression is invalid"),
        ("REMOVE absent.k", "path provided in the update expression is invalid"),
        *((text, "incorrect data type") for text in ["ADD z :one", "ADD z :ss", "DELETE z :ss"]),
        *((text, "incorrect data type") for text in ["ADD ss :ns", "ADD t :one", "SET n = s - n"]),
        ("SET n = :huge + :huge", "Number overflow"),
        ("ADD n :huge", "38 significant digits"),
    ],
    ids=lambda each: each[:30],
)
def test_a_bad_update_is_refused(text, message):
    with pytest.raises(ApiError, match=message):
        changes(text)


def test_key_conditions():
    def tests(text):
        return keys.key_condition(placeholders("KeyConditionExpression", text))

    assert tests("(:one < k) AND :a = p") == {"k": (">", [1]), "p": ("=", ["a"])}
    for text, message in [
        ("p = :a OR k = :a", "Invalid operator used in KeyConditionExpression: OR"),
        ("p = :a AND k <> :a", "Invalid operator used in KeyConditionExpression: <>"),
        ("k > :one AND k < :five", "one condition per key"),
        ("p = k", "Multiple attribute names"),
        ("p = :a AND size(k) > :one", "cannot contain nested operations"),
        ("p.k = :a", "nested attributes"),
        ("begins_with(:a, k)", "key attribute as its first operand"),
    ]:
        with pytest.raises(ApiError, match=message):
            tests(text)


def test_the_paths_of_a_projection_are_apart():
    with pytest.raises(ApiError, match=r"Invalid ProjectionExpression: Two document paths overlap"):
        paths.projection(placeholders("ProjectionExpression", "l[1], n, l"))


def test_a_short_text_cannot_name_a_large_value_without_end():
    texts = {"FilterExpression": longest("a=:v OR ", "a=:v")}
    given = Placeholders(None, {":v": {"S": "x" * 400_000}}, texts)
    with pytest.raises(ApiError, match="over 4 MiB"):
        conditions.condition(given, "FilterExpression")
