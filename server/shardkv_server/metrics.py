"""What a node tells Prometheus. No label names a table, a partition or a key."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric

from shardkv_gateway.meters import RequestMeter
from shardkv_gateway.metrics import (
    counter,
    gauge,
    gauges,
    histograms,
    member_metrics,
    request_metrics,
)
from shardkv_proto.reports.queries import CopyState
from shardkv_server.core.replication.primary import Primary
from shardkv_server.driver import Driver


async def measure(driver: Driver, meter: RequestMeter) -> list[Metric]:
    return [
        *member_metrics(driver.feed),
        *request_metrics(meter, "", "answered"),
        *_disk(driver),
        *_replication(driver),
        *_scrubbing(driver),
        *_history(driver),
        *_transactions(driver),
    ]


def _disk(driver: Driver) -> Iterator[Metric]:
    used, reusable = driver.directory.data.sizes()
    total, free = driver.directory.data.disk()
    free += reusable + driver.compactor.borrowed_bytes
    yield histograms("sync", "To write and sync once.", "file", driver.syncs)
    yield gauge("disk_size_bytes", "Of the disk that holds the data.", total)
    yield gauge("disk_free_bytes", "On that disk, or reusable in the file.", free)
    yield gauge("disk_used_bytes", "Pages in use in the data file.", used)
    yield gauge("disk_file_bytes", "The size of the data file.", driver.directory.data.file_bytes)
    reclaimable = driver.node.space.reclaimable(driver.node.runtime.clock.now(), reusable)
    yield gauge("disk_reclaimable_bytes", "What compaction would give back.", reclaimable)
    yield gauge("compacting", "1 during a compaction.", bool(driver.compactor.running))
    yield gauge("disk_faulty", "1 while the node cannot write.", bool(driver.fault))


def _replication(driver: Driver) -> Iterator[Metric]:
    runtime, replicas = driver.node.runtime, driver.node.manager.replicas.values()
    states = Counter(replica.copy.progress.state for replica in replicas)
    primaries = [replica.role for replica in replicas if isinstance(replica.role, Primary)]
    lags: Counter[str] = Counter()
    for primary in primaries:
        for node, entries in primary.lags().items():
            lags[runtime.name_of(node)] += entries
    copies: dict[str, float] = {state: states[state] for state in get_args(CopyState)}
    yield gauges("copies", "Copies of partitions on this node.", "state", copies)
    yield gauge("primaries", "Partitions that it leads.", len(primaries))
    yield gauges(
        "replication_lag_entries",
        "Log entries that a peer has yet to sync, over the partitions led here.",
        "peer",
        lags,
    )
    yield gauge(
        "uncommitted_bytes",
        "Logged, and not yet committed.",
        driver.node.manager.backlog.uncommitted_bytes,
    )


def _scrubbing(driver: Driver) -> Iterator[Metric]:
    runtime, scrubber = driver.node.runtime, driver.node.scrubber
    since = scrubber.started_at if scrubber.finished_at is None else scrubber.finished_at
    age_s = runtime.clock.now() - since
    yield gauge("scrub_age_seconds", "Since the last whole pass, or else the start.", age_s)
    yield counter("scrub_passes", "Over all of the node's data.", scrubber.passes)
    yield counter("damage_found", "Old or damaged copies and records.", runtime.damage_count)
    yield gauge("slow", "1 while the others go on without it.", runtime.is_slow(runtime.id))


def _history(driver: Driver) -> Iterator[Metric]:
    node = driver.node
    size_bytes = sum(hosted.state.history.size_bytes for hosted in node.partitions.values())
    yield gauge("history_bytes", "Of all the copies on this node.", size_bytes)
    yield gauge("disk_low", "1 while history is cut short to spare the disk.", node.space.is_low)
    yield gauge("feed_lag_seconds", "Age of the oldest change read lately.", node.feeds.lag_s)
    yield gauge("feed_waiting_requests", "Readers that wait for a change.", node.feeds.waiting)


def _transactions(driver: Driver) -> Iterator[Metric]:
    node, transactions = driver.node, driver.node.transactions
    age_s = max((lock.age_s for lock in transactions.long_locks()), default=0)
    yield counter("transaction_commits", "Of those that it coordinated.", transactions.commits)
    yield counter("transaction_conflicts", "Of those that it coordinated.", transactions.conflicts)
    yield gauge("locked_rows", "In the partitions that it leads.", node.manager.backlog.locks)
    yield gauge("lock_age_seconds", "Of the oldest lock, or 0 if under a second.", age_s)
