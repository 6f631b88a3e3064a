"""A row's expiry as the field `$expires_at`, in a file or a data frame.

It holds a time, or null for never. Without it, a row gets what its table gives. A row's own field
of that name gains one more `$`, which reading removes.
"""

import re
import reprlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from shardkv_proto.encoding.text import parse_text
from shardkv_proto.errors import InvalidRequest

FIELD = "$expires_at"
NEVER = "never"  # For CSV, which has no null.

_ALIKE = re.compile(r"\$+expires_at")


def escaped(name: str) -> str:
    return f"${name}" if _ALIKE.fullmatch(name) else name


def escape_names(row: Mapping[str, Any]) -> dict[str, Any]:
    if FIELD not in "".join(row):  # Far quicker than asking of each name.
        return dict(row)
    return {escaped(name): value for name, value in row.items()}


def own_fields(row: dict[str, Any]) -> dict[str, Any]:
    """The row without its expiry, and with its own names."""
    if FIELD not in "".join(row):
        return row
    return {
        name[1:] if _ALIKE.fullmatch(name) else name: value
        for name, value in row.items()
        if name != FIELD
    }


def expiry_in(row: Mapping[str, Any]) -> datetime | str | None:
    """As the `ttl` of a write."""
    value = row.get(FIELD, "")
    value = value.strip() if isinstance(value, str) else value
    if value is None or (isinstance(value, str) and value.lower() == NEVER):
        return NEVER
    if isinstance(value, datetime) or value == "":
        return value or None
    try:
        if not isinstance(value, str):
            raise InvalidRequest(f"{reprlib.repr(value)} is not a time")
        moment: datetime = parse_text("timestamp", value)
    except InvalidRequest as error:
        raise InvalidRequest(
            f"{FIELD} is the row's expiry, and {error}; for a field of that name, write ${FIELD}"
        ) from None
    return moment
