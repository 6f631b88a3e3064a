"""Stamps: the numbers that order a node's entries, and that rows take as their versions."""

from shardkv_proto.encoding.versions import FIRST_STAMP
from shardkv_server.core.partition.clock import NodeClock

RESERVE_US = 1_000_000


class Stamps:
    """A hybrid logical clock: microseconds of cluster time, unless it has seen a higher number."""

    def __init__(self, clock: NodeClock) -> None:
        self.clock = clock
        self.highest = FIRST_STAMP  # Given out or seen.
        self.time_us = 0  # As `now` last read it, or 0 if the node did not know it.

    def observe(self, version: int) -> None:
        if version > self.highest:
            self.highest = version

    def now(self) -> int:
        """Every stamp that the node gives out from now on lies above this."""
        self.time_us = self.clock.time_us()
        if self.time_us > self.highest:
            self.highest = self.time_us
        return self.highest

    def ceiling(self, reserve_us: int) -> int:
        """Ahead of the time and not of the stamps, or each handover would push them further."""
        return self.time_us + reserve_us
