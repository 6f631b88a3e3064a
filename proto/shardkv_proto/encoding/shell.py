"""Commands for a user to paste. Whatever a key holds, a shell reads it as text."""

import math
import shlex
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from shardkv_proto.encoding.decimals import DIGITS_MAX
from shardkv_proto.encoding.schema import Schema


def plain(value: Any) -> Any:
    """A value for JSON, where the reader knows its type."""
    match value:
        case bytes():
            return value.hex()
        case datetime():
            return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
        case UUID():
            return str(value)
        case Decimal():
            return format(value, "f" if abs(value.adjusted()) < DIGITS_MAX else "E")
        case float() if not math.isfinite(value):
            return repr(value)
    return value


def command_line(*words: object, key: Iterable[object] = (), options: Iterable[object] = ()) -> str:
    """`shardkv`, a command and its names, a key's values, and options.

    An argument that starts with a dash goes after `--`, or it would be taken for an option.
    """
    arguments = [*map(str, words), *(str(plain(value)) for value in key)]
    dashed = next((at for at, each in enumerate(arguments) if each.startswith("-")), len(arguments))
    rest = ["--", *arguments[dashed:]] if arguments[dashed:] else []
    line = ("shardkv", *arguments[:dashed], *options, *rest)
    return " ".join(_quoted(str(word)) for word in line)


def can_be_typed(key: Iterable[object]) -> bool:
    """No shell passes on a NUL."""
    return not any(isinstance(value, str) and "\0" in value for value in key)


def key_options(schema: Schema) -> list[str]:
    hashed, ordered = (",".join(map(str, columns)) for columns in (schema.hashed, schema.ordered))
    if not hashed:
        return ["--range", ordered]
    return ["--hash", hashed, "--sort", ordered] if ordered else ["--hash", hashed]


def _quoted(word: str) -> str:
    """Control characters are spelled out, so that the line survives a terminal and a clipboard."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\{byte:03o}" for byte in word.encode(errors="surrogateescape")) + "'"
