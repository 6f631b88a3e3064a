"""This machine's clocks."""

import time
from functools import partial

# Elapsed time must run on while the machine is suspended. Linux calls that clock BOOTTIME.
_ELAPSED = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class SystemClock:
    now = staticmethod(partial(time.clock_gettime, _ELAPSED))  # A node asks at every step.

    def wall_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def wall_us(self) -> int:
        return time.time_ns() // 1_000
