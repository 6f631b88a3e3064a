"""Tables laid along their keys, and the traffic there, as the dashboard draws them.

A `start` is text for people: a key, or a hash in hexadecimal. It is empty at a table's beginning.
"""

from typing import Literal

from msgspec import Struct


class Stretch(Struct, frozen=True):
    """One partition. Nodes are given by name."""

    id: int
    start: str
    width: float  # Its share of the hashes. Ordered keys have no measure, and share equally.
    primary: str
    replicas: list[str]
    in_sync: list[str]
    rows: int | None  # None if no copy answered.
    bytes: int | None
    ops_per_s: float


class KeySpace(Struct, frozen=True):
    table: str
    method: Literal["hash", "range", "compound", "index"]
    key: list[str]
    partitions: list[Stretch]


class Moment(Struct, frozen=True):
    """Rows a second in each band, over the `span_s` that ended `age_s` ago."""

    age_s: float
    span_s: float
    reads: list[float]
    writes: list[float]
    whole: bool  # Every running node answered.


class HeatMap(Struct, frozen=True):
    table: str
    starts: list[str]  # Of the bands, in order.
    window_s: float  # How far back the history goes once it is full.
    moments: list[Moment]  # Oldest first.
