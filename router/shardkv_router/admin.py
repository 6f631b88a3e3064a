"""Admin commands at any router.

Changes go to the controller. Questions are answered here, from a map that the controller has just
confirmed, so that they cost it nothing and still get an answer when there is none.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from msgspec.structs import replace

from shardkv.internal.requests.dispatcher import Dispatcher
from shardkv_net.commands import Call, answer
from shardkv_net.feed import MapFeed
from shardkv_proto.access import aws_secret_of, digest_of
from shardkv_proto.admin import (
    AnyCommand,
    ClusterStatus,
    CompactNode,
    CreateToken,
    GetAudit,
    GetAwsSecret,
    GetCompaction,
    GetHeat,
    GetHeatMap,
    GetHistory,
    GetOutlook,
    GetRevision,
    GetSlow,
    GetStatus,
    GetTraffic,
    ListCandidates,
    ListIndexes,
    ListKeySpaces,
    ListPartitions,
    Outlook,
    Problem,
    RecordEvent,
    RenameTable,
    ReportDeletion,
    ReportRepair,
    Revision,
    SetTtl,
    TrustCopy,
    Verify,
)
from shardkv_proto.auditing import deletion_event, ended, event_of, repair_event, repaired
from shardkv_proto.cluster.audit import Caller, Event
from shardkv_proto.errors import Error, InvalidRequest, OutcomeUnknown, Unavailable
from shardkv_proto.records import Table
from shardkv_proto.reports.queries import Inspect, NodeReport, copies_in
from shardkv_router import confinement
from shardkv_router.compaction import ask_node
from shardkv_router.controller import ControllerCommand
from shardkv_router.controller.trail import entries_in, with_answer
from shardkv_router.loop import ControllerLoop
from shardkv_router.monitoring.diagnosis import Reports
from shardkv_router.monitoring.handovers import Handovers
from shardkv_router.monitoring.heat import heat, sample, traffic
from shardkv_router.monitoring.history import History
from shardkv_router.monitoring.indexes import index_infos
from shardkv_router.monitoring.keyspaces import LOAD_SPAN_S, key_spaces
from shardkv_router.monitoring.slow import slow_requests
from shardkv_router.monitoring.status import (
    cluster_status,
    history_info,
    looks_well,
    nodes_ahead,
    outdated_status,
    partition_infos,
)
from shardkv_router.monitoring.verify import verify
from shardkv_router.peers import Peers
from shardkv_router.primaries import until_renamed, until_ttl_holds
from shardkv_router.recovery.partition import list_candidates, recover_partition

CONFIRM_WITHIN_S = 2.0
HANDOVER_WITHIN_S = 0.6
_DOWN_NODE_WITHIN_S = 0.5
_LOOK_AGAIN_S = 0.05


class Admin:
    def __init__(
        self, feed: MapFeed, control: ControllerLoop, peers: Peers, start_command: str
    ) -> None:
        self.history: History | None = None  # Kept by a router that serves the dashboard.
        self.aws_key: Callable[[], bytes] | None = None  # Reads it, on a secured cluster.
        self.dispatcher: Dispatcher | None = None  # The router's way to the rows.
        self._peers = peers
        self._feed = feed
        self._control = control
        self._start_command = start_command
        self._handovers = Handovers()
        feed.listeners.append(lambda _, records: self._handovers.learn(records, time.monotonic()))

    async def from_client(self, call: Call) -> bytes:
        handle = partial(self._audited, call.sender)
        if call.token:
            handle = partial(confinement.run, call.token, self._feed, handle)
        return await answer(AnyCommand, handle, call)

    async def from_router(self, call: Call) -> bytes:
        """Never passed on again, so stale maps cannot send a command round in a circle."""
        if (cluster := self._feed.map.cluster) and call.cluster not in ("", cluster.id):
            raise Unavailable("the router at that address belongs to another cluster")
        caller = call.sender if call.id else None
        return await answer(ControllerCommand, partial(self._control.execute, caller=caller), call)

    async def _audited(self, caller: Caller, command: AnyCommand) -> object:
        """The controller records its own commands. Any other is recorded before it is run here."""
        if not command.is_audited or isinstance(command, ControllerCommand):
            return await self._handle(caller, command)
        event = event_of(command, caller, self._feed.map)
        try:
            await self._record(event)
        except OutcomeUnknown as error:  # Only the entry is in doubt.
            raise Unavailable(str(error)) from None
        try:
            outcome = await self._handle(caller, command)
        except Error as error:
            outcome = error
        with suppress(Error):
            await self._record(with_answer(event, outcome))
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    async def _handle(self, caller: Caller, command: AnyCommand) -> object:
        if caller.token and hasattr(command, "who"):  # A token's name beats what the client claims.
            command = replace(command, who=caller.token)
        cluster_map = self._feed.map
        match command:
            case GetRevision() | GetOutlook():
                return await self._ask(command)
            case GetStatus():
                return await self.status()
            case ListPartitions() | ListIndexes():
                layout = (await self._table(command.table)).layout
                reports = await self._peers.inspect_nodes(cluster_map, layout)
                table = cluster_map.table(command.table)  # It may have changed meanwhile.
                if isinstance(command, ListIndexes):
                    return index_infos(cluster_map, [table], reports)
                return partition_infos(cluster_map, table, copies_in(reports))
            case GetHistory():
                await self._table(command.table)
                copies = copies_in(await self._peers.inspect_nodes(cluster_map))
                return history_info(cluster_map, cluster_map.table(command.table), copies)
            case GetHeat():
                only = None if command.table is None else await self._table(command.table)
                return await heat(self._peers, cluster_map, only)
            case GetSlow():
                only = None if command.table is None else await self._table(command.table)
                assert self.dispatcher
                return await slow_requests(self._peers, cluster_map, self.dispatcher, command, only)
            case GetTraffic():
                return await traffic(self._peers, cluster_map, await self._table(command.table))
            case ListKeySpaces():
                await self._confirm_map()
                reports, touches = await asyncio.gather(
                    self._peers.inspect_nodes(cluster_map),
                    sample(self._peers, cluster_map, None, LOAD_SPAN_S),
                )
                return key_spaces(cluster_map, reports, touches)
            case GetHeatMap():
                if not self.history:
                    raise InvalidRequest("this router keeps no heat map: start it with --http")
                return self.history.heat_map(await self._table(command.table), time.monotonic())
            case ListCandidates() | TrustCopy():
                if outage := await self._confirm_map():
                    raise Unavailable(outage.cause)
                if isinstance(command, TrustCopy):
                    step = partial(self.submit, caller=None)
                    return await recover_partition(self._peers, self._feed, step, command)
                return await list_candidates(self._peers, cluster_map, command.partition)
            case GetAudit():
                if outage := await self._confirm_map():
                    raise Unavailable(outage.cause)
                return entries_in(self._control.records, command)
            case ReportDeletion():
                begun = replace(caller, id=command.id)
                event = deletion_event(begun, command.table, command.is_filtered)
                return await self._record(ended(event, command.rows, command.is_whole))
            case ReportRepair():
                event = repair_event(replace(caller, id=command.id), command.table, command.index)
                return await self._record(repaired(event, command.repaired))
            case RenameTable() | SetTtl():
                done = await self.submit(command, caller)
                assert isinstance(done, Revision)
                await self._feed.reached(done.revision)
                if isinstance(command, SetTtl):
                    await until_ttl_holds(self._peers, cluster_map, command.table, done.revision)
                else:
                    await until_renamed(self._peers, cluster_map, command.token)
                return done
            case CompactNode() | GetCompaction():
                if isinstance(command, CompactNode):
                    await self._confirm_map()  # So that the node hears of a drop first.
                return await ask_node(self._peers, cluster_map, command)
            case Verify():
                only = None if command.table is None else await self._table(command.table)
                if only is None and (outage := await self._confirm_map()):
                    raise Unavailable(outage.cause)  # There may be tables that we do not know of.
                return await verify(self._peers, cluster_map, only, repair=command.repair)
            case GetAwsSecret() if self.aws_key:
                return aws_secret_of(digest_of(command.token), self.aws_key())
            case GetAwsSecret():
                raise InvalidRequest("this cluster checks no signatures, so any access key will do")
            case CreateToken() if not caller.token:
                # It would protect nothing now, and be a way in later.
                raise InvalidRequest("this cluster checks no tokens: start its members with --tls")
            case CreateToken(seed=True):  # Such a token is exempt from the limits.
                raise InvalidRequest("only a router records a seed, from its own folder")
            case _:
                return await self.submit(command, caller)

    async def status(self) -> ClusterStatus:
        outage, outlook = await self._confirm_map(), None
        if not outage:
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(CONFIRM_WITHIN_S):
                    outlook = await self._ask(GetOutlook())
        assert outlook is None or isinstance(outlook, Outlook)
        cluster_map, deadline = self._feed.map, time.monotonic() + HANDOVER_WITHIN_S
        for look in count():
            reports = await self._peers.inspect_nodes(cluster_map)
            status = cluster_status(
                cluster_map,
                reports,
                self._control.metadata,
                outage,
                outlook,
                handovers=self._handovers.recent(time.monotonic()),
                start_command=self._start_command,
            )
            if outage:
                return status
            # What the map does not show may pass. A node that was only busy answers the next time,
            # and one that is frozen is by then known to be down.
            is_late = look > 0 and time.monotonic() > deadline
            if (status.healthy and not status.handovers) or not looks_well(cluster_map) or is_late:
                break
            await asyncio.sleep(_LOOK_AGAIN_S)
        return await self._unless_outdated(status, reports)

    async def _unless_outdated(self, status: ClusterStatus, reports: Reports) -> ClusterStatus:
        """Nodes refuse an old copy of the metadata, and may then seem down although they run."""
        cluster_map = self._feed.map
        if not reports or any(problem.unavailable for problem in status.problems):
            down = {
                n.id: (n, Inspect(None)) for n in cluster_map.nodes.values() if n.state == "down"
            }
            heard = await self._peers.query_each(down, NodeReport, _DOWN_NODE_WITHIN_S)
            reports = {**reports, **heard}
        # A node may also have heard of an election before we did. Confirming the map settles that.
        is_confirmed = nodes_ahead(cluster_map, reports) and not await self._confirm_map()
        if is_confirmed and nodes_ahead(cluster_map, reports):
            return outdated_status(cluster_map, reports, self._control.metadata)
        return status

    async def submit(self, command: ControllerCommand, caller: Caller | None) -> object:
        """With a caller, the controller puts it on the audit trail."""
        if self._control.term:
            return await self._control.execute(command, caller)
        if controller := self._feed.map.controller:
            return await self._peers.pass_on(controller, command, caller)
        raise Unavailable(self._control.trouble or "no controller has been elected yet")

    async def _record(self, event: Event) -> object:
        return await self.submit(RecordEvent(event), None)

    async def _ask(self, question: GetRevision | GetOutlook) -> Revision | Outlook:
        try:
            answer = await self.submit(question, None)
        except OutcomeUnknown as error:
            raise Unavailable(str(error)) from None  # A question leaves nothing in doubt.
        assert isinstance(answer, Revision | Outlook)
        return answer

    async def _table(self, name: str) -> Table:
        outage = await self._confirm_map()
        if outage and name not in self._feed.map.tables:
            raise Unavailable(outage.cause)
        return self._feed.map.table(name)

    async def _confirm_map(self) -> Problem | None:
        """Bring the map up to date, or say why that cannot be done."""
        try:
            async with asyncio.timeout(CONFIRM_WITHIN_S):
                await self._feed.reached((await self._ask(GetRevision())).revision)
        except (Error, TimeoutError) as error:
            if cause := self._control.trouble:
                advice = (
                    "restore the metadata store, or if it is lost see `shardkv recover metadata`"
                )
            else:
                cause = f"no controller is in touch: {str(error) or 'it does not answer'}"
                advice = "wait a few seconds for an election"
            advice += "; until then nothing fails over, and this map may be out of date"
            return Problem(self._feed.map.cluster is None, None, [], cause, advice)
        return None
