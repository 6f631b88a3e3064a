"""Runs the core: gives it time and disks, and carries out its effects."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any, NoReturn, cast

import lmdb

from shardkv_gateway.meters import Durations
from shardkv_net.clock import SystemClock
from shardkv_net.credentials import Credentials
from shardkv_net.feed import MapFeed
from shardkv_proto.errors import Error
from shardkv_proto.records import Record
from shardkv_proto.requests import Reply, Request
from shardkv_server.compaction import Compactor
from shardkv_server.core.node import Node
from shardkv_server.core.runtime import TICK_S
from shardkv_server.core.storage.store import Mutation
from shardkv_server.core.storage.wal import LogWrite
from shardkv_server.disk.directory import Directory
from shardkv_server.disk.examination import is_disk_full
from shardkv_server.disk.prefetch import PagePrefetcher
from shardkv_server.disk.retirement import Retired
from shardkv_server.disk.worker import Worker
from shardkv_server.peers import Peers
from shardkv_server.slowlog import SlowLog

DISK_RETRY_S = 1.0
STALL_S = {"log": 5.0, "data": 10.0}  # One write to each file. A checkpoint is the larger.
DISK_WATCH_S = 0.5
TIMER_GRAIN_S = 0.001  # The loop rounds to this, and a timer that came early would spin.
STARVED_FACTOR = 8  # A tick is so many times later than the node's own work explains.

log = logging.getLogger(__name__)


class Driver:
    """Events reach `node` through `step`. Its callers are callbacks that take the answer."""

    def __init__(self, directory: Directory, credentials: Credentials) -> None:
        self.directory = directory
        data, batches = directory.data, directory.log.batches()
        self._prefetcher = PagePrefetcher(data.path, data.page_bytes, self.step)
        try:
            self.node = Node(directory.id, data, batches, SystemClock(), Random(), self._prefetcher)
        except OSError as error:
            raise Error(f"cannot read the log in {directory.path}: {error}") from error
        self.compactor = Compactor(directory, self.node, self._prefetcher, self.step)
        self.feed = MapFeed(self.node.runtime.map)
        self.feed.listeners.append(partial(self.step, self._on_map))
        self.peers = Peers(
            directory.id, self.feed.map, credentials, partial(self.step, self.node.receive)
        )
        self.slow_log = SlowLog(self.feed.map, self.serve)
        self.has_news = asyncio.Event()  # For the controller.
        self.syncs = {"log": Durations(), "data": Durations()}
        self._loop = asyncio.get_running_loop()
        self._flush_is_due = False
        self._flush_timer: asyncio.TimerHandle | None = None
        self._failure: asyncio.Future[NoReturn] = self._loop.create_future()
        self._log_thread: Worker | None = None  # While it runs.
        self._is_syncing = False
        self._checkpoint_is_due = asyncio.Event()
        self._writing_since: dict[str, float] = {}
        self._faults: dict[str, str] = {}

    @property
    def fault(self) -> str:
        """Why the node cannot write, if it cannot."""
        if self._faults:
            return next(iter(self._faults.values()))
        for file, began in self._writing_since.items():
            if time.perf_counter() - began > STALL_S[file]:
                return f"a write to its {file} file has not finished in {STALL_S[file]:.0f} s"
        return ""

    async def run(self) -> None:
        """Until cancelled, or until the core breaks."""
        self._log_thread = thread = Worker("log")
        try:
            self._flush_soon()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                tasks.create_task(self._checkpoint())
                tasks.create_task(self._watch_disk())
                tasks.create_task(self._prefetcher.run())
                tasks.create_task(self.compactor.run())
                await self._failure
        finally:
            self._log_thread = None
            thread.close()

    def step(self, event: Callable[..., None], *arguments: Any) -> None:
        """Give the core an event. All those of one turn of the loop share messages and a sync."""
        self._guarded(event, *arguments)
        self._flush_soon()

    def serve(self, request: Request, respond: Callable[[Reply], None]) -> None:
        self.step(self.node.serve, respond, request)

    def _on_map(self, changes: Mapping[str, bytes], touched: list[Record]) -> None:
        own = self.feed.map.nodes.get(self.directory.id)
        if own and own.state == "retired":
            # The core would delete what this map has taken from it, which may be the last copy.
            raise Retired(own.name)
        self.node.on_map(changes, touched)

    def _flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._guarded, self._flush)

    def _on_timer(self) -> None:
        self._flush_timer = None
        self._flush_soon()

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        if self._failure.done():
            return
        try:
            action(*arguments)
        except Exception as error:  # noqa: BLE001 - The core's state is suspect, so `run` ends.
            self._failure.set_exception(error)

    def _flush(self) -> None:
        self._flush_is_due = False
        effects = self.node.flush()
        for node, messages in effects.messages.items():
            self.peers.send(node, messages)
        if self.node.is_behind:
            self._flush_soon()
        if effects.flush_in_s is not None and self._flush_timer is None:
            self._flush_timer = self._loop.call_later(
                effects.flush_in_s + TIMER_GRAIN_S, self._on_timer
            )
        if not self._is_syncing and self._log_thread and self.node.sync_is_due:
            self._is_syncing = True
            self._sync(self.node.begin_sync())
        if self.node.checkpoint_is_due:
            self._checkpoint_is_due.set()
        for caller, answer in effects.answers:
            cast("Callable[[object], None]", caller)(answer)
        for notice in effects.notices:
            log.info("%s", notice)
        for warning in effects.warnings:
            log.error("%s", warning)
        if effects.has_new_request:
            self.has_news.set()

    async def _tick(self) -> NoReturn:
        while True:
            began, cpu_before = self._loop.time(), time.thread_time()
            await asyncio.sleep(TICK_S)
            late_s = self._loop.time() - began - TICK_S
            # To be busy is not to be starved.
            is_starved = late_s > STARVED_FACTOR * (time.thread_time() - cpu_before) + TICK_S
            self.step(self.node.tick, late_s if is_starved else 0.0)

    async def _watch_disk(self) -> NoReturn:
        while True:
            with suppress(OSError, lmdb.Error):  # Then writes fail too, and say why.
                (total, free), space = self.directory.data.disk(), self.node.space
                was_low, sizes = space.is_low, self.directory.data.sizes()
                free += self.compactor.borrowed_bytes
                space.take(self.node.runtime.clock.now(), total, free, *sizes)
                if space.is_low and not was_low:
                    log.warning("the disk is low, so tables with copies here lose their history")
            await asyncio.sleep(DISK_WATCH_S)

    # Each file is written until that works. A failed write harms nothing that was written before.

    def _sync(self, batch: LogWrite) -> None:
        """By callbacks, since every write waits for this, and a task costs two turns more."""
        if self._log_thread:
            self._writing_since["log"] = time.perf_counter()
            ended = partial(self.step, self._on_synced, batch)
            self._log_thread.run(partial(self.directory.log.write, batch), ended)

    def _on_synced(self, batch: LogWrite, error: Exception | None) -> None:
        if isinstance(error, OSError):
            self._note_failure("log", error)
            self._loop.call_later(DISK_RETRY_S, self._sync, batch)
        elif error:
            raise error
        else:
            self._note_success("log")
            self._is_syncing = False
            self.node.finish_sync()

    async def _checkpoint(self) -> NoReturn:
        while True:
            while not self.node.checkpoint_is_due or self._failure.done():
                self._checkpoint_is_due.clear()
                await self._checkpoint_is_due.wait()
            self._flush_soon()  # Its beginning makes room for writes that were held back.
            await self._commit(self.node.begin_checkpoint())
            self.step(self.node.finish_checkpoint)
            now = self.node.runtime.clock.now()
            self.node.space.note_checkpoint(now, self.node.store.applied_bytes)

    async def _commit(self, changes: list[Mutation]) -> None:
        while True:
            self._writing_since["data"] = time.perf_counter()
            try:
                await self.compactor.commit(changes)
                break
            except (lmdb.Error, OSError) as error:
                self._note_failure("data", error)
                await asyncio.sleep(DISK_RETRY_S)
        self._note_success("data")

    def _note_failure(self, file: str, error: lmdb.Error | OSError) -> None:
        if file not in self._faults:
            why = self._why(file, error)
            self._faults[file] = f"it cannot write to {self.directory.path}: {why}"
            log.error("out of service: %s", self._faults[file])
            self.has_news.set()

    def _note_success(self, file: str) -> None:
        self.syncs[file].add(time.perf_counter() - self._writing_since.pop(file))
        if self._faults.pop(file, None):
            log.info("the %s file can be written again", file)
            self.has_news.set()

    def _why(self, file: str, error: lmdb.Error | OSError) -> str:
        return "the disk is full" if is_disk_full(self.directory.path / file) else str(error)
