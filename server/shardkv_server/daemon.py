"""A storage node as a process: its ports, its start and its clean stop."""

import asyncio
import gc
import logging
import os
import signal
import sys
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import uvloop

from shardkv_gateway.gateway import Gateway
from shardkv_gateway.meters import RequestMeter
from shardkv_gateway.ports import Ports, ServingOptions
from shardkv_gateway.streams import answer_call
from shardkv_net import commands
from shardkv_net.credentials import Credentials
from shardkv_net.feed import follow
from shardkv_proto import __version__
from shardkv_proto.cluster.control import RETIRED
from shardkv_proto.cluster.host import host_id
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import Error
from shardkv_proto.protocol import Service
from shardkv_proto.records import Node
from shardkv_proto.reports.queries import NodeQuery
from shardkv_server.attachment import Attachment
from shardkv_server.core.storage.store import Damaged
from shardkv_server.disk import replacement, retirement
from shardkv_server.disk.directory import Directory, open_directory
from shardkv_server.disk.identity import Identity
from shardkv_server.disk.retirement import Retired
from shardkv_server.driver import Driver
from shardkv_server.queries import answer_query

DRAIN_S = 0.2  # For the last answers and lease releases to leave.
GC_ALLOCATIONS = 20_000  # Between collections: a batch of rows comes and goes within this.

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NodeOptions(ServingOptions):
    name: str
    data: Path
    routers: list[str]
    zone: str = ""
    host_id: str = ""


def run(options: NodeOptions) -> None:
    """Serve until SIGTERM or SIGINT, or until `Retired`. It may start the process over."""
    check_name("node", options.name)
    if options.zone:
        check_name("zone", options.zone)
    if options.host_id:
        check_name("host", options.host_id)
    credentials = options.credentials()
    # At the default 5 ms, the log's thread would wait longer for the GIL than for the disk.
    sys.setswitchinterval(0.0002)
    stop = asyncio.Event()
    with open_directory(options.data, options.name, watch_crashes=True) as directory:
        try:
            uvloop.run(_run(options, credentials, directory, stop))
            return
        except Damaged as damage:
            log.error("starting over, since the data file is beyond use: %s", damage)
            replacement.prepare(
                directory.path, Identity.of(directory.id, options.name), str(damage)
            )
    if not stop.is_set():
        _start_over()


def _start_over() -> NoReturn:
    """As the same process, so that it needs no supervisor, but with none of its memory."""
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _retire(driver: Driver, name: str) -> NoReturn:
    path = driver.directory.path
    if not _holds_nothing(driver, name):
        raise Retired(
            f"node {name} may hold the last copy of some rows, so nothing was erased: delete them "
            f"once `shardkv status` is healthy. The data directory {path} {RETIRED}"
        )
    farewell = f"node {name} was drained, and its rows are erased. This data directory {RETIRED}"
    retirement.erase(path, farewell)
    raise Retired(farewell)


def _holds_nothing(driver: Driver, name: str) -> bool:
    """Being retired does not prove it: so is a directory that was only thought to be lost."""
    runtime = driver.node.runtime
    if not runtime.map.nodes[runtime.id].drained:
        return False
    # The directory may still keep half of an earlier storage id of this name.
    namesakes = {node.id for node in runtime.map.nodes.values() if node.name == name}
    partitions = filter(runtime.map.table_of, runtime.map.partitions.values())
    return all(namesakes.isdisjoint(partition.replicas) for partition in partitions)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _run(
    options: NodeOptions, credentials: Credentials, directory: Directory, stop: asyncio.Event
) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    driver = Driver(directory, credentials)
    try:
        await _serve(options, credentials, driver, stop)
    except Retired:
        _retire(driver, options.name)


async def _serve(
    options: NodeOptions, credentials: Credentials, driver: Driver, stop: asyncio.Event
) -> None:
    feed, directory = driver.feed, driver.directory
    meter = RequestMeter()
    answer = meter.around(driver.slow_log.serve) if options.http else driver.slow_log.serve
    gateway = Gateway(feed, credentials, node=directory.id, serve=answer)
    ports = Ports(options, credentials, feed)
    ports.serve(gateway)
    questions = partial(commands.answer, NodeQuery, partial(answer_query, driver))
    ports.peers.add_stream(Service.NODE, partial(answer_call, questions))
    ports.peers.services[Service.REPLICATION] = driver.peers.serve
    record = Node(
        id=directory.id,
        name=options.name,
        zone=options.zone,
        address=ports.address,
        peer_address=ports.peer_address,
        version=__version__,
        host=options.host_id or host_id(),
    )
    attachment = Attachment(driver, record, credentials)
    log.info("node %s (storage id %s) is listening on %s", record.name, record.id, record.address)
    gc.freeze()
    gc.set_threshold(GC_ALLOCATIONS)
    try:
        async with _metrics(options, ports, driver, meter), asyncio.TaskGroup() as group:
            health = group.create_task(ports.report_health())
            await asyncio.gather(ports.clients.start(), ports.peers.start())
            tasks = [
                group.create_task(driver.run()),
                group.create_task(follow(feed, options.routers, credentials, as_member=True)),
                group.create_task(attachment.run()),
            ]
            await stop.wait()
            health.cancel()
            await attachment.hand_over()
            await gateway.close()
            await asyncio.gather(ports.clients.stop(DRAIN_S), asyncio.sleep(DRAIN_S))
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:  # Before Python 3.11.4, `except*` would group it again.
        known, unknown = errors.split((Error, Damaged))
        if known is None or unknown:
            raise
        raise _first(known) from None
    finally:
        await gateway.close()
        await asyncio.gather(ports.clients.stop(None), ports.peers.stop(None), driver.peers.close())
    log.info("node %s has stopped", record.name)


def _metrics(
    options: NodeOptions, ports: Ports, driver: Driver, meter: RequestMeter
) -> AbstractAsyncContextManager[object]:
    if not options.http:
        return nullcontext()
    from shardkv_gateway.web import WebPort
    from shardkv_server.metrics import measure

    port = WebPort(options, ports.clients.gate, ports.address, partial(measure, driver, meter))
    return port.serving("metrics")
