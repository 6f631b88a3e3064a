"""What a log entry holds."""

from typing import TypeAlias

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from shardkv_proto.encoding.rows import HEADER_START
from shardkv_server.core.storage.sections import OUTBOX, TOMBSTONES, Section
from shardkv_server.core.storage.store import Mutation

# A row's part in the history: its version, that of the change before or 0, a `ChangeKind`, and the
# bytes that its body has in common with the old one, first and last.
ChangeSummary: TypeAlias = tuple[int, int, int, int, int]


class BackfillStep(Struct, frozen=True, array_like=True, gc=False):
    """How far a backfill has got in a partition."""

    id: int  # Of an index or a shadow table.
    cursor: bytes  # The next store key.
    rows: int
    start: bytes = b""  # Of the last step,
    found: int = 0  # and how many of the rows that it saw are there after its own entry.


class Effect(Struct, frozen=True, array_like=True, gc=False):
    # Position, the stored row after or None if deleted, and the size of the row before or 0.
    rows: list[tuple[bytes, bytes | None, int]]
    request_id: bytes = b""
    outcomes: bytes = b""  # An encoded `idempotency.Group`.
    # By the prefix of a partitioned section, and then by position. In format 1, a list.
    records: dict[bytes, list[Mutation]] | list[Mutation] = {}
    step: BackfillStep | None = None
    # If the table keeps history: one for each row, or None where it is no change.
    changes: list[ChangeSummary | None] = []
    steady_ms: int = 0  # When those were made.
    trimmed: list[bytes] = []  # The records to delete, each a version and a position.
    horizon: int = 0
    more_outcomes: list[tuple[bytes, bytes]] = []  # Of other request ids.

    def encode(self) -> bytes:
        return bytes(memoryview(encode(self)))  # Without msgspec's spare room, since it is kept.


decode_effect = Decoder(Effect).decode


def records_of(effect: Effect) -> dict[bytes, list[Mutation]]:
    if isinstance(effect.records, dict):
        return effect.records
    return {
        section.prefix: [
            (key, value)
            for key, value in effect.records
            if value is None or section_in_format_1(value) == section
        ]
        for section in (OUTBOX, TOMBSTONES)
    }


def section_in_format_1(value: bytes) -> Section:
    """It kept tombstones among the outbox records. They begin as a row does, and those do not."""
    return TOMBSTONES if value.startswith(HEADER_START) else OUTBOX
