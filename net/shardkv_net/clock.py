"""This machine's clocks."""

import time

# Elapsed time must run on while the machine is suspended. Linux calls that clock BOOTTIME.
_ELAPSED = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class SystemClock:
    def now(self) -> float:
        return time.clock_gettime(_ELAPSED)

    def wall_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def wall_us(self) -> int:
        return time.time_ns() // 1_000
