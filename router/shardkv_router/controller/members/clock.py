"""How cluster time (`shardkv_proto.cluster.clock`) starts, slews and steps.

- **A new controller carries on** the steady time that its members count. It asks them again after
  a pause, or if one is far from its own count: its own machine may be the one that is wrong.
- **Without the counts of most hosts,** it goes by the count that is least in doubt, its own first.
  A count is in doubt for as long as its process was stopped or stood still, since a leap of the
  machine's clock looks just the same. If that was long, and most hosts do not bear it out, nobody
  is told the time until they do or an operator chooses.
- **If none has a count,** it starts from the median of the hosts' wall clocks, once a majority has
  reported, and never before the last time that a node recalls.
- **It slews** towards the median of those wall clocks that are near it.
- **It steps** when a majority of the hosts, and at least two, agree, or when an operator says so.

A host has one vote, the median of its nodes. Routers have none: nothing says which host is theirs.
"""

from collections import defaultdict
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from math import inf
from statistics import median_high, median_low
from typing import Literal

from msgspec.structs import replace

from shardkv_proto.admin import ClockInfo, MemberClock, Problem, SetClock
from shardkv_proto.cluster.clock import (
    DELAY_S_MAX,
    TOLERANCE_MS,
    Reading,
    TimeAnswer,
    describe_skew,
)
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import NODE_SILENCE_MAX_S
from shardkv_proto.encoding.text import did_you_mean
from shardkv_proto.errors import ConditionFailed, NotFound, Unavailable
from shardkv_proto.limits import OUTCOME_RETENTION_MS
from shardkv_proto.records import Steps
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.liveness import Liveness

SLEW_RATE = 0.005  # Ten times the worst drift that NTP allows for.
SLEW_WITHIN_MS = 60_000  # A clock that is further off is not followed at all.
SAMPLE_S_MAX = 5.0  # For so long a reading counts.
CONFIRM_MS_MAX = 600_000  # Between an operator's look at a clock and the step to it.
DOUBT_MS_MAX = 180_000  # Enough for a restart, since a node saves the time once a minute.
_AGREES_WITHIN = timedelta(milliseconds=50)
_SET_WITHIN_MS = 1_000
_RATE_SLACK_S = 0.2  # A member whose clock runs fast makes a delay seem less than none.
_IDS_AHEAD_MS_MAX = 1 << 44  # 557 years. No clock is that wrong, so more is damage.


@dataclass(frozen=True, slots=True)
class _Sample:
    """A reading. Its times are origins: what each clock showed when the controller's showed 0."""

    heard_at: float
    wall_ms: float
    steady_ms: float | None  # None unless it is counting.
    sure_ms: float | None  # Steady time is no earlier.


class ClusterClock:
    def __init__(self, cluster_map: ClusterMap, liveness: Liveness, now: float) -> None:
        self._map = cluster_map
        self._liveness = liveness
        self._now = now
        self._origin_ms: float | None = None  # Of steady time.
        self._doubt_ms = 0.0  # How much of that count passed in gaps that nobody has confirmed.
        self._samples: dict[str, _Sample] = {}
        self._asking_since: float | None = liveness.clock  # Meanwhile, nobody is told the time.
        self._answered: set[str] = set()  # Their echoes are of this controller's clock.
        self._outvoted: set[str] = set()  # They are told the time, though their counts differ.
        self._ids_ahead_ms = 0  # Of steady time: the furthest that any node has found in its data.
        self._review_due = False

    @property
    def _steps(self) -> Steps:
        return self._map.cluster.steps if self._map.cluster else Steps()

    @property
    def step(self) -> timedelta:
        """From a date in steady time to the same moment in cluster time."""
        return timedelta(milliseconds=self._steps.time_ms)

    def steady_date(self, time_of_day: datetime) -> datetime:
        """Plans are dated so, since then the time between two dates has really elapsed."""
        if self._origin_ms is None:
            return time_of_day - self.step
        return datetime.fromtimestamp(self._origin_ms / 1000 + self._now, UTC)

    def date_at(self, now: float, time_of_day: datetime) -> datetime:
        """Cluster time, between two ticks. This machine's clock stands for it while they agree."""
        date = self.steady_date(time_of_day) + self.step
        if self._origin_ms is not None:
            date += timedelta(seconds=now - self._now)
        return time_of_day if abs(date - time_of_day) < _AGREES_WITHIN else date

    def steady_ms(self) -> int | None:
        """None while it is unknown or in doubt."""
        if self._origin_ms is None or self._asking_since is not None:
            return None
        return int(self._origin_ms + self._now * 1000)

    def time_ms(self) -> int | None:
        steady_ms = self.steady_ms()
        return None if steady_ms is None else steady_ms + self._steps.time_ms

    def hear(self, reading: Reading, now: float) -> TimeAnswer:
        self._notice_gap(now)
        if not self._map.cluster or reading.cluster != self._map.cluster.id:
            return TimeAnswer(now, None, is_counted=True)
        delay_s = inf if reading.echo is None else now - reading.echo
        if reading.member in self._answered and TOLERANCE_MS < abs(delay_s) * 1000 < inf:
            self._ask_again()  # One of the two machines has stood still, and not known it.
        is_timely = -_RATE_SLACK_S <= delay_s <= DELAY_S_MAX
        if is_member := self._is_member(reading.member):
            self._answered.add(reading.member)
        is_counted = is_timely and is_member
        at_ms = (now - delay_s / 2 if is_timely else now) * 1000
        steady_ms = reading.steady_ms - at_ms if reading.is_counting else None
        sure_ms = reading.sure_ms - at_ms if reading.sure_ms else None
        sample = _Sample(self._liveness.clock, reading.wall_ms - at_ms, steady_ms, sure_ms)
        if is_counted:
            self._count(reading, sample)
        may_tell = self._asking_since is None and (is_counted or not self._differs(sample))
        told_ms = int(self._origin_ms + now * 1000) if may_tell and self._origin_ms else None
        return TimeAnswer(now, told_ms, is_counted)

    def _count(self, reading: Reading, sample: _Sample) -> None:
        if not self._differs(sample):
            self._outvoted.discard(reading.member)
        elif self._asking_since is None and reading.member not in self._outvoted:
            self._ask_again()
        self._samples[reading.member] = sample
        ahead_ms = reading.request_ms - reading.steady_ms
        is_right = self._asking_since is None and reading.is_counting and not self._differs(sample)
        if is_right and self._ids_ahead_ms < ahead_ms < _IDS_AHEAD_MS_MAX:
            self._ids_ahead_ms, self._review_due = ahead_ms, True
        self._review_due |= abs(self._skew_of(sample) or 0) > TOLERANCE_MS
        if self._asking_since is not None:
            self._find_time()

    def _notice_gap(self, now: float) -> None:
        """Only the members can say whether that much time has really passed."""
        if (gap_ms := abs(now - self._now) * 1000) > TOLERANCE_MS:
            self._now = now
            self._doubt_ms += gap_ms
            self._ask_again()

    def _ask_again(self) -> None:
        self._asking_since, self._samples = self._liveness.clock, {}

    def _differs(self, sample: _Sample) -> bool:
        if self._origin_ms is None or sample.steady_ms is None:
            return False
        return abs(sample.steady_ms - self._origin_ms) > TOLERANCE_MS

    def tick(self, now: float) -> None:
        self._notice_gap(now)
        passed_ms, self._now = max(now - self._now, 0.0) * 1000, now
        oldest = self._liveness.clock - SAMPLE_S_MAX
        self._samples = {m: s for m, s in self._samples.items() if s.heard_at >= oldest}
        if self._asking_since is not None:
            self._find_time()
        elif self._origin_ms is not None:
            most_ms = passed_ms * SLEW_RATE
            self._origin_ms += min(max(self._slew_ms(), -most_ms), most_ms)

    def _find_time(self) -> None:
        counts = {m: s.steady_ms for m, s in self._samples.items() if s.steady_ms}
        votes = self._votes(counts)
        origin_ms = median_low(votes) if self._is_majority(votes) else None
        if origin_ms is None or not self._is_beyond_dispute(origin_ms, counts):
            if not self._has_heard_everyone():
                return
            origin_ms = origin_ms or self._without_most_counts()
        if origin_ms is None:
            self._origin_ms = None
        else:
            self._start_at(origin_ms)

    def _without_most_counts(self) -> float | None:
        """None if there is no telling."""
        samples = self._samples
        doubted = [
            (s.steady_ms - s.sure_ms, s.steady_ms)
            for s in samples.values()
            if s.steady_ms and s.sure_ms
        ]
        if self._origin_ms is not None:
            if not self._doubt_ms:
                return self._origin_ms
            doubted.append((self._doubt_ms, self._origin_ms))
        if not doubted:
            return self._cold_start()
        doubt_ms, count_ms = min(doubted)
        if doubt_ms <= TOLERANCE_MS:
            return count_ms
        if agreed := self._agreed([ms - count_ms for ms in self._walls()]):
            return min(count_ms, max([count_ms + median_low(agreed), *self._recalled()]))
        said = {m: s.steady_ms or s.wall_ms - self._steps.time_ms for m, s in samples.items()}
        near = [ms for ms in self._votes(said) if abs(ms - count_ms) <= TOLERANCE_MS]
        return count_ms if doubt_ms <= DOUBT_MS_MAX or self._is_majority(near) else None

    def _start_at(self, origin_ms: float) -> None:
        self._origin_ms, self._asking_since, self._review_due = origin_ms, None, True
        self._doubt_ms = 0.0
        self._outvoted = {m for m, sample in self._samples.items() if self._differs(sample)}

    def _is_beyond_dispute(self, origin_ms: float, counts: Mapping[str, float]) -> bool:
        """Whether those who have yet to report could not outvote it."""
        near = {m: ms for m, ms in counts.items() if abs(ms - origin_ms) <= TOLERANCE_MS}
        nodes = self._liveness.nodes()
        is_most_nodes = 2 * sum(node.id in near for node in nodes) > len(nodes)
        return is_most_nodes and self._is_majority(self._votes(near))

    def _has_heard_everyone(self) -> bool:
        """Any member that runs may have a count. One that seems down has a moment to appear."""
        waited_s = self._liveness.clock - (self._asking_since or 0.0)
        running = [node.id for node in self._liveness.nodes() if node.is_running]
        if waited_s > 2 * SAMPLE_S_MAX:
            return True
        awaited = running if waited_s > NODE_SILENCE_MAX_S else self._names()
        return all(member in self._samples for member in awaited)

    def _cold_start(self) -> float | None:
        walls = self._walls()
        if not self._is_majority(walls):
            return None
        recalled = self._recalled()
        possible = [ms for ms in walls if all(ms >= last - TOLERANCE_MS for last in recalled)]
        # Of two clocks, the earlier deletes no row that is stored. Without any, the later is the
        # safer: putting it right shortens no row's life.
        middle = median_low if self._map.tables else median_high
        return max([middle(possible), *recalled] if possible else recalled)

    def _recalled(self) -> list[float]:
        return [sample.sure_ms for sample in self._samples.values() if sample.sure_ms]

    def _slew_ms(self) -> float:
        """Between two clocks it stays where it is, so neither can pull it alone."""
        skews = self._skews()
        near = [ms for ms in skews if abs(ms) <= SLEW_WITHIN_MS]
        if not near or not self._is_majority(skews):
            return 0.0
        return min(max(0.0, median_low(near)), median_high(near))

    def _agreed_skews(self) -> list[float]:
        return self._agreed(self._skews())

    def _agreed(self, skews: list[float]) -> list[float]:
        """Those of the hosts that agree, if they are enough to step the time."""
        groups = ([ms for ms in skews if 0 <= ms - first <= TOLERANCE_MS] for first in skews)
        agreed = [group for group in groups if len(group) >= 2 and self._is_majority(group)]
        return min(agreed, key=lambda group: min(map(abs, group)), default=[])

    def advance(self, edit: Edit) -> None:
        if not self._review_due or self._origin_ms is None or self._asking_since is not None:
            return
        steps, agreed = self._steps, self._agreed_skews()
        ahead_ms = self._ids_ahead_ms - steps.request_ms
        if agreed and min(map(abs, agreed)) > TOLERANCE_MS:
            self._step(edit, round(median_low(agreed)), f"{len(agreed)} hosts agree")
        elif ahead_ms > OUTCOME_RETENTION_MS + TOLERANCE_MS:  # No node would accept such an id now.
            raised = replace(steps, request_ms=self._ids_ahead_ms)
            self._record(edit, raised, "request ids go on from the latest that a node holds")
        else:
            self._review_due = False

    def set(self, command: SetClock, edit: Edit) -> ClockInfo | None:
        """The answer, once cluster time is that of the member's clock."""
        members = {name: member for member, name in self._names().items()}
        name, steps = command.member, self._steps
        if name not in members:
            raise NotFound(f"there is no node or router {name!r}{did_you_mean(name, members)}")
        if not (sample := self._samples.get(members[name])):
            raise Unavailable(f"{name} has not reported its clock")
        since_ms = sample.wall_ms + self._now * 1000 - command.seen_ms
        if not -TOLERANCE_MS <= since_ms <= CONFIRM_MS_MAX:
            raise ConditionFailed(f"the clock of {name} has jumped since it was shown")
        if self._asking_since is not None:
            if not self._has_heard_everyone():
                raise Unavailable("the controller is still asking the members for the time")
            self._start_at(max([sample.wall_ms - steps.time_ms, *self._recalled()]))
        skew_ms, agreed = self._skew_of(sample), self._agreed_skews()
        assert skew_ms is not None
        if abs(skew_ms) <= _SET_WITHIN_MS:
            return self.info()
        if agreed and all(abs(ms - skew_ms) > TOLERANCE_MS for ms in agreed):
            raise ConditionFailed(
                f"the clocks of {len(agreed)} hosts agree against that of {name}, and would step "
                "the time back again: correct the clocks that are wrong"
            )
        self._step(edit, skew_ms, f"{command.who or 'an operator'} chose the clock of {name}")
        return None

    def _step(self, edit: Edit, by_ms: int, reason: str) -> None:
        steps = replace(self._steps, time_ms=self._steps.time_ms + by_ms)
        self._record(edit, steps, f"cluster time is now {describe_skew(by_ms)} the old: {reason}")

    def _record(self, edit: Edit, steps: Steps, reason: str) -> None:
        assert self._map.cluster
        edit.put(replace(self._map.cluster, steps=steps), reason)

    def info(self) -> ClockInfo:
        hosts, members = {node.id: node.host for node in self._liveness.nodes()}, []
        for member, name in self._names().items():
            sample = self._samples.get(member)
            wall_ms = int(sample.wall_ms + self._now * 1000) if sample else None
            skew_ms = self._skew_of(sample) if sample else None
            role: Literal["node", "router"] = "node" if member in hosts else "router"
            members.append(MemberClock(name, role, hosts.get(member, ""), wall_ms, skew_ms))
        if self._origin_ms is None:
            return ClockInfo(None, members)
        return ClockInfo(int(self._origin_ms + self._now * 1000) + self._steps.time_ms, members)

    def problems(self) -> list[Problem]:
        if self._origin_ms is None:
            if not self._liveness.nodes() or not self._has_heard_everyone():
                return []
            cause = "no node takes writes until most hosts have reported their clocks"
            advice = "start their nodes, or name a right clock with `shardkv clock set NODE`"
            return [Problem(True, None, [], cause, advice)]
        return [
            Problem(
                False,
                None,
                [],
                f"the clock of {', '.join(f'{m.role} {m.name}' for m in members)} "
                f"is {describe_skew(skew_ms)} cluster time",
                "correct that clock (no row expires by it); or, if it is the right one, "
                f"step cluster time to it with `shardkv clock set {members[0].name}`",
            )
            for skew_ms, members in self._wrong_clocks()
        ]

    def _wrong_clocks(self) -> list[tuple[int, list[MemberClock]]]:
        """Each host's skew and members. A router is taken to be on a host whose clock it shows."""
        hosts: dict[str, tuple[int, list[MemberClock]]] = {}
        for member in self.info().members:
            if (skew_ms := member.skew_ms) and abs(skew_ms) > TOLERANCE_MS:
                alike = (h for h, (ms, _) in hosts.items() if abs(ms - skew_ms) <= TOLERANCE_MS)
                host = member.host or next(alike, member.name)
                hosts.setdefault(host, (skew_ms, []))[1].append(member)
        return list(hosts.values())

    def worst_skew_ms(self) -> int:
        return max((abs(self._skew_of(s) or 0) for s in self._samples.values()), default=0)

    def _is_member(self, member: str) -> bool:
        return self._liveness.state(member) != "retired" or member in self._names()

    def _names(self) -> dict[str, str]:
        routers = self._map.cluster.routers if self._map.cluster else ()
        nodes = {node.id: node.name for node in self._liveness.nodes()}
        return nodes | {router.address: router.address for router in routers}

    def _votes(self, by_member: Mapping[str, float]) -> list[float]:
        by_host = defaultdict(list)
        for node in self._liveness.nodes():
            if node.host and node.id in by_member:
                by_host[node.host].append(by_member[node.id])
        return list(map(median_low, by_host.values()))

    def _is_majority(self, votes: Sized) -> bool:
        """A record of format 1 names no host, so most nodes must have said theirs since."""
        hosts = [node.host for node in self._liveness.nodes()]
        return 2 * len(votes) > len({*hosts} - {""}) and 2 * hosts.count("") < len(hosts)

    def _walls(self) -> list[float]:
        """Each host's wall clock, as the origin that would make cluster time equal to it."""
        step_ms = self._steps.time_ms
        return self._votes({member: s.wall_ms - step_ms for member, s in self._samples.items()})

    def _skews(self) -> list[float]:
        return [] if self._origin_ms is None else [ms - self._origin_ms for ms in self._walls()]

    def _skew_of(self, sample: _Sample) -> int | None:
        if self._origin_ms is None:
            return None
        return round(sample.wall_ms - self._steps.time_ms - self._origin_ms)
