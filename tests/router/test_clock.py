"""How the controller starts, slews and steps cluster time, with scripted members."""

from datetime import UTC, datetime

import pytest

from shardkv_proto.admin import GetClock, GetOutlook, ListPlans, MakePlan, SetClock
from shardkv_proto.cluster.clock import SteadyClock
from shardkv_proto.errors import ConditionFailed, NotFound, Unavailable
from shardkv_proto.records import Steps
from tests.router.rig import Rig

START_MS = 1_700_000_000_000
DAY_MS = 86_400_000
YEAR_MS = 365 * DAY_MS


class Member:
    def __init__(self, rig, host):
        self.host, self.error_ms, self.request_ms, self._rig = host, 0, 0, rig
        self.steady, self.elapsed_s = SteadyClock(self), 1_000

    def now(self):
        return self._rig.now + self.elapsed_s

    def leap(self, ms):
        """Both of its clocks."""
        self.elapsed_s += ms / 1000
        self.error_ms += ms

    def wall_ms(self):
        return round(START_MS + self._rig.now * 1000 + self.error_ms)


class Clocks(Rig):
    """Nodes a, b and so on, on the hosts given."""

    def __init__(self, hosts, **errors_ms):
        super().__init__(nodes="")
        self.members = {id: Member(self, host) for id, host in zip("abcde", hosts, strict=False)}
        self.set(**errors_ms)
        self.start(*self.members)

    def set(self, **errors_ms):
        for id, error_ms in errors_ms.items():
            self.members[id].error_ms = error_ms

    def start(self, *ids):
        for id in ids:
            self.attach(id, host=self.members[id].host)
        self.sync(5)

    def reboot(self, back, off_ms=0):
        """Every machine. Each node recalls the time, and each host has a new id."""
        self.now += off_ms / 1000
        for member in self.members.values():
            member.steady.origin_ms -= off_ms
            member.steady.is_counting = member.steady.is_told = False
            member.host += "2"
        self.elect()
        self.start(*back)

    def restart(self, back, off_ms=0):
        """Every process, but no machine."""
        self.now += off_ms / 1000
        for member in self.members.values():
            member.steady.is_told = False
        self.elect()
        self.start(*back)

    def sync(self, seconds=2):
        for _ in range(round(seconds / 0.5)):
            self.now += 0.5
            self.core.tick(self.now)
            self.core.set_time(datetime.fromtimestamp(self.members["a"].wall_ms() / 1000, UTC))
            for id in self.streams:
                self.beat(id)
                member = self.members[id]
                reading = member.steady.reading("ours", id, member.request_ms)
                member.steady.take(self.core.sync_clock(reading, self.now), member.now())
            self.settle()

    @property
    def time_ms(self):
        return self.execute(GetClock()).time_ms

    @property
    def error_ms(self):
        return self.time_ms - START_MS - self.now * 1000

    def problems(self):
        return [p for p in self.execute(GetOutlook()).problems if "clock" in p.cause]

    def set_clock(self, id):
        return self.execute(SetClock(id, self.members[id].wall_ms()))


def near(ms):
    return pytest.approx(ms, abs=100)


@pytest.mark.parametrize("error_ms", [YEAR_MS, -YEAR_MS])
@pytest.mark.parametrize(
    ("hosts", "wrong"),
    [("xxx", "abc"), ("xxy", "ab"), ("xxy", "c"), ("xyz", "a"), ("xxxyz", "abc"), ("wxyz", "ab")],
)
def test_it_takes_most_hosts_and_at_least_two_to_step(hosts, wrong, error_ms):
    rig = Clocks(hosts)
    rig.set(**dict.fromkeys(wrong, error_ms))
    rig.sync()
    rig.elect()
    rig.start(*rig.members)
    assert rig.error_ms == near(0)
    problems = rig.problems()
    assert len(problems) == len({rig.members[id].host for id in wrong})
    way = "ahead of" if error_ms > 0 else "behind"
    assert problems[-1].cause.endswith(f"node {wrong[-1]} is 365 days {way} cluster time")
    assert f"`shardkv clock set {wrong[0]}`" in problems[0].advice


def test_a_host_gets_one_warning_though_its_nodes_round_differently():
    rig = Clocks("xxyz")
    rig.set(a=-7_200_100, b=-7_199_900)
    rig.sync()
    (problem,) = rig.problems()
    assert problem.cause == "the clock of node a, node b is 2 hours behind cluster time"
    assert rig.execute(GetOutlook()).clock_skew_ms == near(7_200_100)


@pytest.mark.parametrize("error_ms", [YEAR_MS, -YEAR_MS, 6_000])
def test_hosts_that_agree_step_it_and_leave_request_time_alone(error_ms):
    rig = Clocks("xyz")
    rig.set(a=error_ms, b=error_ms)
    rig.sync()
    assert rig.map.cluster.steps.time_ms == near(error_ms)
    assert rig.map.cluster.steps.request_ms == 0
    rig.elect()
    rig.start(*rig.members)
    assert rig.error_ms == near(error_ms)
    assert rig.problems()[0].cause.startswith("the clock of node c is")


def test_hosts_that_are_down_still_count_and_wrong_ones_must_agree():
    rig = Clocks("vwxyz")
    rig.set(a=YEAR_MS, b=YEAR_MS, c=2 * YEAR_MS)
    rig.close("d")
    rig.close("e")
    rig.sync(10)
    assert rig.error_ms == near(0)


@pytest.mark.parametrize(("hosts", "far"), [("xxx", ""), ("xyz", ""), ("xxy", "c")])
def test_slewing_outruns_the_worst_ordinary_drift(hosts, far):
    rig = Clocks(hosts)
    for second in range(0, 600, 2):
        rig.set(**{id: -YEAR_MS if id in far else second * 0.5 for id in rig.members})
        rig.sync()
    assert rig.error_ms == pytest.approx(300, abs=5)
    assert rig.map.cluster.steps == Steps()


@pytest.mark.parametrize(
    ("hosts", "error_ms", "followed_ms"),
    [("xxx", 30_000, 500), ("xxx", 90_000, 0), ("xxy", 30_000, 0), ("xxyz", 30_000, 0)],
)
def test_it_slews_slowly_and_never_to_a_far_or_outvoted_clock(hosts, error_ms, followed_ms):
    rig = Clocks(hosts)
    rig.set(**{id: error_ms for id, member in rig.members.items() if member.host == "x"})
    rig.sync(100)
    assert rig.error_ms == pytest.approx(followed_ms, abs=10)


@pytest.mark.parametrize("hosts", ["xxy", "xyz"])
@pytest.mark.parametrize("error_ms", [YEAR_MS, -YEAR_MS])
def test_a_start_from_nothing_ignores_one_wrong_clock(hosts, error_ms):
    rig = Clocks(hosts)
    rig.create()
    rig.set(c=error_ms)
    rig.reboot("abc", off_ms=DAY_MS)
    assert rig.error_ms == near(0)


def test_the_only_host_never_starts_before_the_time_that_it_recalls():
    rig = Clocks("xxx")
    rig.set(a=-YEAR_MS, b=-YEAR_MS, c=-YEAR_MS)
    rig.reboot("abc", off_ms=DAY_MS)
    assert rig.error_ms == near(-DAY_MS - 500)  # They were last sure of it one round earlier.


@pytest.mark.parametrize("leap_ms", [YEAR_MS, 60_000])
def test_the_only_node_that_is_up_cannot_move_the_controllers_count(leap_ms):
    rig = Clocks("xyz")
    rig.close("b")
    rig.close("c")
    rig.members["a"].leap(leap_ms)
    rig.sync(15)
    assert rig.error_ms == near(0)
    assert rig.members["a"].steady.now_ms() == near(rig.time_ms)


@pytest.mark.parametrize("hosts", ["xyz", "xxy"])
def test_a_new_controller_tells_nobody_a_lone_count_that_may_have_leapt(hosts):
    rig = Clocks(hosts)
    rig.members["a"].leap(YEAR_MS)
    rig.restart("a")
    rig.sync(15)
    assert (rig.time_ms, rig.members["a"].steady.is_told) == (None, False)
    assert "`shardkv clock set NODE`" in rig.problems()[0].advice
    rig.start("b", "c")
    assert rig.error_ms == near(0)


def test_a_controller_that_leaps_with_the_only_node_waits_for_an_operator():
    rig = Clocks("xyz")
    rig.close("b")
    rig.close("c")
    rig.now += YEAR_MS / 1000
    rig.sync(15)
    assert rig.time_ms is None
    rig.set_clock("a")
    assert rig.error_ms == near(0)


@pytest.mark.parametrize("leap_ms", [YEAR_MS, 60_000])
def test_the_clocks_of_rebooted_hosts_outvote_a_lone_count(leap_ms):
    rig = Clocks("xyz")
    rig.members["a"].leap(leap_ms)
    for id in "bc":
        rig.members[id].steady.is_counting = False
    rig.restart("abc")
    assert (rig.error_ms, rig.map.cluster.steps) == (near(0), Steps())


@pytest.mark.parametrize(
    ("hosts", "back", "rebooted", "off_ms"),
    [
        ("xxx", "a", "", DAY_MS),
        ("xyz", "ab", "", DAY_MS),
        ("xyz", "ab", "b", DAY_MS),
        ("xxy", "ab", "", 90_000),
        ("xyz", "a", "", 90_000),
    ],
)
def test_an_ordinary_restart_does_not_wait_for_missing_nodes(hosts, back, rebooted, off_ms):
    rig = Clocks(hosts)
    for id in rebooted:
        rig.members[id].steady.is_counting = False
    rig.restart(back, off_ms)
    assert rig.members["a"].steady.is_told
    assert rig.error_ms == near(0)


def test_a_rebooted_host_counts_once_though_some_of_its_nodes_stay_down():
    rig = Clocks("xxx")
    rig.reboot("a")
    assert rig.members["a"].steady.is_told
    assert {node.host for node in rig.map.nodes.values()} == {"x2"}


def test_without_a_majority_nobody_is_told_until_an_operator_names_a_clock():
    rig = Clocks("xyz")
    rig.reboot("a", off_ms=DAY_MS)
    assert rig.time_ms is None
    assert not rig.members["a"].steady.is_told
    assert "`shardkv clock set NODE`" in rig.problems()[0].advice
    with pytest.raises(Unavailable, match="b has not reported"):
        rig.set_clock("b")
    rig.set_clock("a")
    rig.sync()
    assert rig.members["a"].steady.is_told
    assert rig.error_ms == near(0)


@pytest.mark.parametrize("error_ms", [YEAR_MS, -YEAR_MS])
def test_an_operator_steps_it_once_however_often_the_command_comes(error_ms):
    rig = Clocks("xxx")
    rig.set(a=error_ms, b=error_ms, c=error_ms)
    rig.sync()
    assert [member.skew_ms for member in rig.set_clock("a").members] == [near(0)] * 3
    revision = rig.revision
    rig.set_clock("a")
    assert (rig.revision, rig.error_ms, rig.problems()) == (revision, near(error_ms), [])


def test_an_operator_is_refused_a_clock_that_is_unknown_outvoted_or_has_jumped():
    rig = Clocks("xyz")
    seen_ms = rig.members["a"].wall_ms()
    rig.set(a=YEAR_MS)
    rig.sync()
    with pytest.raises(NotFound, match="no node or router 'q'"):
        rig.execute(SetClock("q", seen_ms))
    with pytest.raises(ConditionFailed, match="has jumped"):
        rig.execute(SetClock("a", seen_ms))
    with pytest.raises(ConditionFailed, match="2 hosts agree against"):
        rig.set_clock("a")
    assert rig.error_ms == near(0)


def test_readings_that_waited_for_a_paused_controller_step_nothing():
    rig = Clocks("xyz")
    late = [member.steady.reading("ours", id) for id, member in rig.members.items()]
    rig.now += 60
    for reading in late:
        assert rig.core.sync_clock(reading, rig.now).steady_ms is None
    rig.sync()
    assert (rig.error_ms, rig.map.cluster.steps) == (near(0), Steps())


def test_a_member_with_a_wrong_count_is_outvoted_and_put_right():
    rig = Clocks("xxx")
    rig.members["a"].steady.origin_ms += YEAR_MS
    rig.sync()
    assert rig.error_ms == near(0)
    assert rig.members["a"].steady.now_ms() == near(rig.time_ms)


def test_a_step_moves_the_dates_of_plans_and_so_leaves_their_ages():
    rig = Clocks("xxxx")
    rig.create()
    rig.execute(MakePlan("token", drain=("d",)))
    rig.set(**dict.fromkeys(rig.members, -YEAR_MS))
    rig.sync(10)
    rig.set_clock("a")
    (plan,) = rig.execute(ListPlans())
    assert rig.time_ms - plan.proposed_at.timestamp() * 1000 == near(10_000)


def test_a_stranger_is_told_nothing():
    rig = Clocks("xyz")
    reading = rig.members["a"].steady.reading("another", "a")
    assert rig.core.sync_clock(reading, rig.now).steady_ms is None


@pytest.mark.parametrize(("ahead_ms", "raised_ms"), [(YEAR_MS, YEAR_MS), (60_000, 0), (1 << 62, 0)])
def test_request_time_goes_on_from_ids_that_an_old_wrong_clock_left(ahead_ms, raised_ms):
    rig = Clocks("xyz")
    rig.members["a"].request_ms = rig.time_ms + ahead_ms
    rig.sync()
    assert rig.map.cluster.steps.request_ms == pytest.approx(raised_ms, abs=1_000)
    assert rig.error_ms == near(0)
