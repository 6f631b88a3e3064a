"""Cluster time: one time of day for the whole cluster, which no single machine's clock can move.

It has two parts, and the map holds what is added to the first:

    cluster time = steady time + Steps.time_ms       by which rows expire
    request time = steady time + Steps.request_ms    by which request ids are dated and forgotten

**Steady time** is set from the hosts' wall clocks when a cluster starts from nothing running. From
then on it advances with elapsed time, and slews a little. Every node and router keeps a count of
it, which it compares with the controller's once a second. So it outlives any of them.

A **step** is a write to the metadata, and so is durable, fenced and ordered like any other. Request
time leaves the steps out. If cluster time is put back a year, ids go on from where they were: none
falls below a node's horizon, and no idempotency record stays for a year, or goes early.

For example, a cluster starts at 12:00 by a clock that is an hour fast, and ten minutes later an
operator corrects it. Steady time and request time are 12:10, and cluster time is 11:10.

No safety rule rests on two members' counts being close. The rules by which time starts, slews and
steps are in `shardkv_router.controller.members.clock`.
"""

from typing import Protocol

from msgspec import Struct

SYNC_INTERVAL_S = 1.0
DELAY_S_MAX = 1.0  # A message that took longer says too little about the time.
TOLERANCE_MS = 5_000  # Clocks that are this close agree.
_SYNC_AGAIN_S = 0.1


class Clock(Protocol):
    """A machine's two clocks."""

    def now(self) -> float:
        """Seconds, never going back, at a rate within a few percent of every other node's."""

    def wall_ms(self) -> int:
        """The time of day, which may be wrong by any amount."""

    def wall_us(self) -> int: ...


class Reading(Struct, frozen=True):
    """A member's clocks, for the controller."""

    cluster: str
    member: str  # A node's storage id, or a router's address.
    wall_ms: int
    steady_ms: int  # 0 if it has never known it.
    is_counting: bool  # Otherwise `steady_ms` is from before a reboot.
    sure_ms: int  # The last steady time that it was sure of. Its clock may have leapt since.
    # The last answer's `sent_at`, plus the time since it came. The rest of the way to the
    # controller's own clock is the time that the two messages took.
    echo: float | None
    request_ms: int = 0  # The latest time of a request id that a node has found in its data.


class TimeAnswer(Struct, frozen=True):
    sent_at: float  # On the controller's clock of elapsed time.
    steady_ms: int | None  # None while it finds out.
    is_counted: bool  # Otherwise the reading came late, or there is no telling.


class SteadyClock:
    """A member's count of steady time."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.is_told = False  # By a controller, since the process started.
        self.is_counting = False
        self.sure_ms = 0
        self.pause_s = _SYNC_AGAIN_S  # Before the next reading.
        self.origin_ms: float | None = None  # The steady time at which `clock.now()` was 0.
        self._echo_s: float | None = None

    def now_ms(self) -> int:
        return 0 if self.origin_ms is None else int(self.origin_ms + self.clock.now() * 1000)

    def reading(self, cluster: str, member: str, request_ms: int = 0) -> Reading:
        echo = None if self._echo_s is None else self._echo_s + self.clock.now()
        count = self.now_ms(), self.is_counting, self.sure_ms
        return Reading(cluster, member, self.clock.wall_ms(), *count, echo, request_ms)

    def take(self, answer: TimeAnswer, asked_at: float) -> None:
        """The answer was true at some moment since `asked_at`. The count moves only as far as it
        must to fit that, so a slow answer does not put a good count back.
        """
        now = self.clock.now()
        self._echo_s = answer.sent_at - now
        self.pause_s = SYNC_INTERVAL_S if self.is_told and answer.is_counted else _SYNC_AGAIN_S
        if answer.steady_ms is not None and now - asked_at <= DELAY_S_MAX:
            least, most = answer.steady_ms - now * 1000, answer.steady_ms - asked_at * 1000
            self.origin_ms = min(max(self.origin_ms or least, least), most)
            self.is_told = self.is_counting = True
            self.sure_ms = self.now_ms()


def describe_skew(ms: int) -> str:
    """Such as "3 hours ahead of", to go before the time that a clock is compared with."""
    units = {"days": 86_400_000, "hours": 3_600_000, "minutes": 60_000}
    unit = next((unit for unit, size in units.items() if abs(ms) >= 2 * size), None)
    amount = f"{abs(ms) / units[unit]:,.0f} {unit}" if unit else f"{abs(ms) / 1000:.1f} s"
    return f"{amount} {'behind' if ms < 0 else 'ahead of'}"
