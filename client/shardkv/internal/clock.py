"""This machine's clocks."""

import time
from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

# Elapsed time must run on while the machine is suspended. Linux calls that clock BOOTTIME.
_ELAPSED = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class SystemClock:
    def now(self) -> float:
        return time.clock_gettime(_ELAPSED)

    def wall_ms(self) -> int:
        return time.time_ns() // 1_000_000


def boot_id() -> str:
    """Names the run of the machine that `SystemClock.now` counts from. Empty if nothing does."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""
