"""What a node keeps, and the advice that a router gives, with no cluster."""

from types import SimpleNamespace

import pytest
from msgspec.msgpack import encode
from msgspec.structs import replace

from shardkv import F
from shardkv.internal.requests.tracing import Tracers
from shardkv.internal.scans.plan import plan_scan
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.records import Partitioning, Table
from shardkv_proto.reports.slow import Shape, Trace
from shardkv_proto.requests import Changes, Commits, Gets, Reply, Request, Scan, Writes
from shardkv_proto.transactions import Commit
from shardkv_router.monitoring.slow import costliest
from shardkv_router.monitoring.slow_advice import advise
from shardkv_server import slowlog
from shardkv_server.slowlog import SlowLog

TABLE = Table(1, "t", Schema.parse("user:str", "day:int"), 1, Partitioning("fixed"), 1)


class Node:
    """Each request takes as long as it is told to."""

    def __init__(self, monkeypatch):
        self.now_s = 1e9
        monkeypatch.setattr(slowlog, "perf_counter", lambda: self.now_s)
        layouts = SimpleNamespace(layout={1: SimpleNamespace(table=TABLE)}.get)
        self.log = SlowLog(layouts, self._serve, lambda: self.now_s)

    def _serve(self, request, respond):
        seconds, reply = self._next
        self.now_s += seconds
        respond(reply)

    def ask(self, body, seconds, reply=None, trace=None, layout=1):
        self._next, answers = (seconds, reply or Reply()), []
        self.log.serve(Request("", layout, body, caller="app", trace=trace), answers.append)
        assert answers == [self._next[1]]

    def page(self, run, step, filter, examined, seconds=0.001):
        trace = Trace(run, step, encode(Shape("scan", filter=filter)))
        self.ask(Scan(b"", b"z"), seconds, Reply(examined=examined), trace)

    def shown(self, by="time"):
        return [each.request for each in costliest(self.log.summaries(None), {1: TABLE}, by)]


@pytest.fixture
def node(monkeypatch):
    return Node(monkeypatch)


def test_requests_by_key_count_only_when_slow_and_a_feed_not_for_its_wait(node):
    found = Reply(statuses=[Status.OK] * 2, values=[b"row", b""])
    node.ask(Gets([b"a", b"b"]), 0.04, found)
    node.ask(Changes([], 0, wait_ms=5_000), 5.01)
    assert node.shown() == []
    node.ask(Gets([b"a", b"b"]), 0.1, found)
    node.ask(Writes(b"", [Write(0, b"a", Kind.PUT, b"")]), 0.2, Reply(statuses=[Status.OK]))
    commits = Commits([Commit(b"id", 0, 1).encode()])
    node.ask(commits, 0.3, Reply(statuses=[Status.CONFLICT]), layout=0)
    node.ask(Commits([b"damaged"]), 9.0, layout=0)
    node.ask(Changes([], 0, through=5), 0.4)
    assert [(e.who, e.kind, round(e.seconds, 3), e.examined, e.returned) for e in node.shown()] == [
        ("app", "feed", 0.4, 0, 0),
        ("app", "commit", 0.3, 1, 0),
        ("app", "write", 0.2, 1, 1),
        ("app", "get", 0.1, 2, 1),
    ]


def test_a_long_scan_outlasts_floods_in_bounded_memory_and_is_forgotten_after_an_hour(node):
    for step in range(100):
        node.page(0, step, "long", 2_000, seconds=0.01)
        for run in range(20 * step + 1, 20 * step + 21):
            node.page(run, 0, "long", 1)
            node.page(run, 0, f"shape {run}", 1)
        node.now_s += 20
    summaries = node.log.summaries(None)
    assert len(summaries) <= slowlog.PERIODS * slowlog.SUMMARIES_MAX
    assert max(len(each.runs) for each in summaries) <= slowlog.RUNS_MAX
    first = node.shown("rows")[0]
    assert (first.filter, first.examined, first.runs) == ("long", 200_000, 2_001)
    assert (first.seconds, first.total_seconds) == pytest.approx((1.0, 3.0), rel=0.01)
    node.now_s += 3_600
    assert node.shown() == []


def advice_for(node, where, *indexes, sample=(), name="t", kind="scan", **options):
    table = replace(TABLE, name=name, indexes=indexes)
    tracer = plan_scan(table, {"where": where, **options}).tracer(
        SimpleNamespace(tracers=Tracers()), kind
    )
    tracer.mark(request := Request("", 1, Scan(b"", b"z")))
    node.ask(request.body, 1.0, Reply(examined=1_000, count=3), request.trace)
    ((shown, _, shape),) = costliest(node.log.summaries(None), {1: table}, "time")
    return " | ".join([shape.filter, *advise(table, shape, shown, sample)])


def index(on, **options):
    return Index(name="by_a", columns=parse_index_columns(on), **{"scope": "local"} | options)


@pytest.mark.parametrize(
    ("where", "indexes", "expected"),
    [
        (None, [], "no condition"),
        (F("day") > 3, [], "The key would serve this if it also gave user."),
        ((F("a") == 1) | (F("b") != 2), [], "a = ? or b != ? | No key or index can serve"),
        ((F("b") > 1) & F("a").is_in([1, 2]), [], "--on a:int,b:int --local"),
        (F("a") == 1, [index("a:int,b:int")], "shardkv query t by_a A"),
        (F("a") > 1, [index("a:int", scope="global", by="hash")], "create t by_a_2 --on a:int"),
        (F("a") == 1, [index("a:int,b:int", sparse=True)], "create t by_a_2"),
        (F("a") == 1, [index("a:int", state="failed")], "create t by_a_2"),
        (F("text").contains("x"), [], "No key or index can serve"),
        (F("price") > 1, [], "--on price:float"),
        (F("mixed") == 1, [], "No index on mixed can be added"),
        (F("a; rm $x") == 1, [], "by_a_rm_x --on 'a; rm $x:int'"),
        (F("a:str,b") == 1, [], "can be added"),
        ((F("user") == "ada") & (F("a") != 1), [], "The key already serves all"),
    ],
)
def test_advice(node, where, indexes, expected):
    sample = [{"text": "xy", "price": 1, "mixed": 1}, {"price": 1.5, "mixed": "1"}]
    assert expected in advice_for(node, where, *indexes, sample=sample)


def test_a_query_that_replaces_a_count_counts_and_keeps_the_other_tests(node):
    advice = advice_for(node, (F("a") == 1) & (F("b") != 2), index("a:int"), kind="count")
    assert advice.endswith("other tests as the query's filter. | shardkv query t by_a A --count")


def test_a_scan_of_a_tiny_table_is_not_told_to_read_less(node):
    node.page(1, 0, "", examined=3)
    assert advise(TABLE, Shape("scan"), node.shown()[0], ()) == ("", "")


def test_a_name_with_a_leading_dash_is_not_taken_for_an_option(node):
    advice = advice_for(node, F("a") == 1, name="-t")
    assert advice.endswith("shardkv index create --on a:int --local -- -t by_a")


@pytest.mark.parametrize(
    ("rows", "seconds", "command"),
    [(2_000, 0.9, ""), (2_000, 9.0, "shardkv hot t"), (60, 0.055, "shardkv hot t")],
)
def test_a_bulk_write_is_no_sign_of_trouble_unless_it_waited(node, rows, seconds, command):
    node.ask(Scan(b"", b"z"), seconds, Reply(examined=rows))
    assert advise(TABLE, Shape("write"), node.shown()[0], ()).command == command
