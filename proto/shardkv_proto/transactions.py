"""A transaction, as a client hands it to the node that is to commit it.

The client reads with `noted`, and keeps the stamp that comes with each key and each page. It
collects its writes, and sends all of that at once to the primary of the transaction's *home*.

| A commit with            | Is                         | And is answered                         |
|--------------------------|----------------------------|-----------------------------------------|
| A request id, and writes | A transaction              | With its one outcome                    |
| No request id            | Read-only: any node will do| OK if its reads still hold, or CONFLICT |
| A request id alone       | A question about that one  | With its outcome. If it had none, that  |
|                          |                            | is CONFLICT from now on                 |

The outcomes are logged at the home, so every repeat gets the same:

- OK, with the version that all of its writes share.
- CONFLICT: something that it read has changed or is about to, or it waited too long for a lock.
- CONDITION_FAILED, NOT_FOUND or INVALID: `Detail.index` is the first write that failed, and
  `Detail.old` its row. All that the transaction read was still true then.

RETRY, EXPIRED and IN_DOUBT mean what they do for a write. A commit that is malformed or past a
limit is INVALID too, whenever it is sent.
"""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.msgpack import Decoder, encode

from shardkv_proto.limits import (
    TRANSACTION_READS_MAX,
    TRANSACTION_TABLES_MAX,
    TRANSACTION_WRITES_MAX,
)
from shardkv_proto.operations import Count, Version, Write


class Noted(Struct, frozen=True, array_like=True, gc=False):
    """A read: the stored positions [start, end), or with no `end` one key, there or not.

    A scan notes all that its page covered, whatever its filter let through. The interval may span
    partitions. A layout that has been replaced or renamed since gives CONFLICT.
    """

    layout: Count
    start: bytes
    end: bytes
    stamp: Version


class Commit(Struct, frozen=True, array_like=True, gc=False):
    """The request id and the ordinal name it, as they do a write. Commits may share an id.

    The home is a stored position, as a rule that of the first write. It must be the same row in
    every repeat, placed anew after a salt or a rekey, as the writes are.

    Each write comes with its layout, and its ordinal is its place in the list. Writes to one row
    take effect in order. They are puts, updates, deletes and checks, and none returns the old row.
    """

    request_id: bytes = b""
    ordinal: Count = 0
    home_layout: Count = 0
    home_position: bytes = b""
    writes: Annotated[list[tuple[Count, Write]], Meta(max_length=TRANSACTION_WRITES_MAX)] = []
    reads: Annotated[list[Noted], Meta(max_length=TRANSACTION_READS_MAX)] = []
    # By layout, as in `Request`, where it is not 0. For a table that was read, as it was then.
    renamed: Annotated[dict[Count, Version], Meta(max_length=TRANSACTION_TABLES_MAX)] = {}
    # When the caller first tried, by the clock of request ids, or 0 for the time in this id. The
    # older of two transactions goes first, so one that is run again after a conflict keeps this.
    began_ms: Annotated[int, Meta(ge=0, lt=1 << 43)] = 0
    wait_ms: Count = 5_000  # For locks. It should end before the caller's own timeout does.
    returns_rows: bool = False  # Fill in `Detail.rows`.

    def encode(self) -> bytes:
        return encode(self)


decode_commit = Decoder(Commit).decode
