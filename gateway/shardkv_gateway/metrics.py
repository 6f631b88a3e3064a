"""Meters and figures as Prometheus's metric families, whose names all start with `shardkv_`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from shardkv_gateway.meters import BOUNDS_S, Durations, RequestMeter
from shardkv_net.feed import MapFeed
from shardkv_proto import __version__
from shardkv_proto.operations import Status

# The usual kinds are there from the start, at zero, so that a rate shows their first failure.
_KINDS = ("gets", "writes", "scan", "query")


def gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(f"shardkv_{name}", help, value)


def counter(name: str, help: str, value: float) -> Metric:
    return CounterMetricFamily(f"shardkv_{name}", help, value)


def gauges(name: str, help: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"shardkv_{name}", help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def histograms(name: str, help: str, label: str, values: Mapping[str, Durations]) -> Metric:
    family = HistogramMetricFamily(f"shardkv_{name}_seconds", help, labels=[label])
    bounds = [*map(str, BOUNDS_S), "+Inf"]
    for key, durations in values.items():
        buckets = list(zip(bounds, accumulate(durations.counts), strict=True))
        family.add_metric([key], buckets, durations.total_s)
    return family


def request_metrics(meter: RequestMeter, prefix: str, verb: str) -> Iterator[Metric]:
    requests = CounterMetricFamily(
        f"shardkv_{prefix}requests",
        f"Batches {verb}, by the status of their worst row.",
        labels=["kind", "status"],
    )
    rows = CounterMetricFamily(f"shardkv_{prefix}rows", f"Rows in batches {verb}.", labels=["kind"])
    durations = {kind: meter.durations[kind] for kind in (*_KINDS, *meter.durations)}
    for kind in durations:
        rows.add_metric([kind], meter.rows[kind])
        for status in Status:
            requests.add_metric([kind, status.name.lower()], meter.requests[kind, status])
    yield from (requests, rows)
    yield histograms(f"{prefix}request", "From a batch's arrival to its reply.", "kind", durations)


def member_metrics(feed: MapFeed) -> Iterator[Metric]:
    yield gauges("build_info", "The release that is running.", "version", {__version__: 1})
    yield gauge("map_revision", "Of the map that this process holds.", feed.map.revision)
    yield gauge("map_live", "1 while that map is being kept up to date.", feed.live)
    yield from ProcessCollector(registry=None).collect()


def render(families: Iterable[Metric]) -> bytes:
    class Given(Collector):
        def collect(self) -> Iterable[Metric]:
            return families

    registry = CollectorRegistry()
    registry.register(Given())
    return generate_latest(registry)
