"""The costliest requests: what clients say of their own, what nodes keep, and what is shown.

One scan is many requests to many nodes. Its client gives them all one `Trace`, so that a router can
add up the nodes' shares of that *run*. Runs of one caller that have one `Shape` are shown together.
"""

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import Count

SHAPE_BYTES_MAX = 4 << 10
TERMS_MAX = 8
SHOWN_DEFAULT, SHOWN_MAX = 20, 1_000

Kind: TypeAlias = Literal[
    "scan",
    "count",
    "query",
    "delete range",
    "backup",
    "verify",
    "read",  # A page that came with no trace.
    "get",
    "write",
    "commit",
    "feed",
    "snapshot",
    "index wait",
]
Order: TypeAlias = Literal["time", "rows", "total"]


class Term(Struct, frozen=True, array_like=True):
    """A test that every matching row passes, and that a key or an index could serve."""

    field: str
    test: Literal["=", "in", "range", "contains"]
    type: str = ""  # Of the value that it is compared with.


class Shape(Struct, frozen=True, array_like=True):
    """A request without its values."""

    kind: Kind
    index: str = ""
    filter: str = ""  # Its prefix and bounds too.
    terms: Annotated[tuple[Term, ...], Meta(max_length=TERMS_MAX)] = ()
    is_dynamodb: bool = False  # Then its filter narrows nothing.


class Trace(Struct, frozen=True, array_like=True, gc=False):
    """Marks a request as a part of a run. It changes nothing about the answer."""

    run: Annotated[int, Meta(ge=0, le=INT_MAX)]
    step: Count  # The run's requests are numbered from 0.
    shape: Annotated[bytes, Meta(max_length=SHAPE_BYTES_MAX)]  # As MessagePack. Nodes only keep it.
    # Nodes may send rows that the caller never gets: past a limit, or failing a filter of its own.
    returned_max: Annotated[int, Meta(ge=0, le=INT_MAX)] = INT_MAX


class Run(Struct, array_like=True, gc=False):
    """One node's share of a run, or of a request that has no trace. Times are since 1970."""

    began_s: float
    ended_s: float
    seconds: float = 0.0
    examined: int = 0
    returned: int = 0
    step: int = -1  # The latest, and what its trace said.
    returned_max: int = INT_MAX


class Summary(Struct, array_like=True):
    """What one node has done for one caller, table and shape in a few minutes."""

    caller: str
    table: int
    shape: bytes
    count: int = 0  # Of the runs that began here.
    seconds: float = 0.0
    examined: int = 0
    runs: dict[int, Run] = {}  # The costliest and the latest.


class SlowRequest(Struct, frozen=True, kw_only=True):
    """Like requests of the last hour. The first figures are those of the costliest run."""

    time: datetime
    who: str
    table: str
    kind: Kind
    seconds: float  # That nodes spent on it, added up.
    examined: int
    returned: int
    index: str
    filter: str
    runs: int
    total_seconds: float
    total_examined: int
    last: datetime
    advice: str = ""
    command: str = ""  # For a shell.
    partial: bool = False  # Some node did not answer, so the figures may be too low.
