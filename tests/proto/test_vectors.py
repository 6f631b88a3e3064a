"""The vectors in the specification. Stored data depends on every one of them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.rows import decode_fields, encode_fields
from shardkv_proto.encoding.schema import Column, Schema
from shardkv_proto.encoding.text import parse_text

SPECIFICATION = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")


def vectors(kind):
    section = SPECIFICATION.split(f"### {kind} vectors")[1].split("\n#")[0]
    _heading, _rule, *lines = (line for line in section.splitlines() if line.startswith("|"))
    cells = [re.findall("`(.*?)`", line) for line in lines]
    assert cells
    return [
        pytest.param(what, json.loads(value), bytes.fromhex(encoded), id=f"{what} {value}")
        for what, value, encoded in cells
    ]


@pytest.mark.parametrize(("column", "text", "encoded"), vectors("Value"))
def test_value(column, text, encoded):
    column = Column.parse(f"k:{column}")
    value = parse_text(column.type, text)
    assert column.encode(value) == encoded
    assert Schema((), (column,)).decode(encoded) == (value,)


@pytest.mark.parametrize(("options", "texts", "position"), vectors("Position"))
def test_position(options, texts, position):
    schema = Schema.parse(**dict(re.findall(r"--(\w+) (\S+)", options)))
    key = tuple(parse_text(c.type, text) for c, text in zip(schema.columns, texts, strict=True))
    assert schema.position(key) == position
    assert schema.decode(position) == key


@pytest.mark.parametrize(("kind", "value", "body"), vectors("Row"))
def test_row(kind, value, body):
    row = {
        "v": value if kind == "json" else set(value) if kind == "set" else parse_text(kind, value)
    }
    assert encode_fields(row) == body
    assert decode_fields(body) == row


def test_a_process_with_another_hash_seed_finds_the_same_position():
    program = (
        "from shardkv_proto.encoding.schema import Schema\n"
        "print(Schema.parse(hash='id:str').position(['größe']).hex())"
    )
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert bytes.fromhex(printed) == Schema.parse(hash="id:str").position(["größe"])


@pytest.mark.parametrize(("options", "row", "entry"), vectors("Entry"))
def test_entry(options, row, entry):
    _, on, _, by, *unique = options.split()
    index = Index(
        name="i", columns=parse_index_columns(on), scope="global", by=by, unique=bool(unique)
    )
    assert b"".join(index.entries(bytes.fromhex("8000000000000001"), row)) == entry
