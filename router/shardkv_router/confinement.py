"""Holds a command to its token's tables and expiry. Its role was checked where it came in.

A limited token may send only the commands in `RULES`, so a new one starts out refused. A rule's
`check` comes before the command, and `shown` takes other tables out of its answer.

Ids are counted up, so anyone can guess that of the next table. A command for an id that the map
lacks is therefore answered here, and never reaches the controller.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from shardkv_net.feed import MapFeed
from shardkv_proto import admin
from shardkv_proto.access import Limit
from shardkv_proto.auditing import OTHER_TABLES
from shardkv_proto.cluster.audit import AuditEntry
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import PlanInfo
from shardkv_proto.errors import Denied, NotFound
from shardkv_proto.records import Table, Token
from shardkv_proto.reports.heat import Heat
from shardkv_router.monitoring.expiring import expiry_warnings
from shardkv_router.monitoring.status import verdict

Handle: TypeAlias = Callable[[Any], Awaitable[Any]]

_AHEAD_US_MAX = 60_000_000
_WHOLE_CLUSTER = "act on the whole cluster"
_REMOVALS = (admin.DropTable, admin.DropIndex, admin.ReleaseHold, admin.RevokeToken)


class _Caller(NamedTuple):
    limit: Limit
    feed: MapFeed

    @property
    def map(self) -> ClusterMap:
        return self.feed.map

    def refusal(self, action: str) -> Denied:
        return Denied(self.limit.refusal(action))

    def tables(self) -> list[Table]:
        return [table for table in self.map.tables.values() if self.limit.covers(table.name)]

    def check(self, table: Table | None) -> None:
        if table is None:
            raise NotFound("the table has been dropped")
        if not self.limit.covers(table.name):  # Whose name is not the caller's to know.
            raise self.refusal("use that table")


class Rule(NamedTuple):
    check: Callable[[_Caller, Any], None]
    shown: Callable[[_Caller, Any], object] | None = None


async def run(token: Token, feed: MapFeed, handle: Handle, command: admin.Command[Any]) -> object:
    if isinstance(command, admin.CreateToken):
        _check_lifetime(token, command)
    if limit := token.limit:
        answer = await _confined(_Caller(limit, feed), handle, command)
    else:
        answer = await handle(command)
    if isinstance(answer, admin.ClusterStatus):
        warnings = expiry_warnings(feed.map, token, feed.time_ms())
        return replace(answer, problems=[*answer.problems, *warnings])
    return answer


def _check_lifetime(maker: Token, command: admin.CreateToken) -> None:
    if maker.expires_ms and not 0 < command.expires_ms <= maker.expires_ms:
        raise Denied(
            f"token {maker.name!r} expires at {maker.expiry_text}, "
            "and may not make a token that lasts longer: give an earlier expiry"
        )


async def _confined(caller: _Caller, handle: Handle, command: admin.Command[Any]) -> object:
    if (rule := RULES.get(type(command))) is None:
        raise caller.refusal(_WHOLE_CLUSTER)
    if not command.changes_nothing:  # It is judged by the names that tables have now.
        await caller.feed.reached((await handle(admin.GetRevision())).revision)
    try:
        rule.check(caller, command)
    except NotFound:
        if isinstance(command, _REMOVALS):
            return admin.Revision(caller.map.revision)  # As a retry expects.
        raise
    match command:
        case admin.PutHold():
            command = _own_hold(caller, command)
        case admin.GetSlow():  # Before the list is cut, or others would crowd its own out.
            command = replace(command, among=tuple(table.name for table in caller.tables()))
        case admin.SteerPlan():
            if (await handle(admin.GetPlan(command.plan))).proposed_by != caller.limit.token:
                raise caller.refusal("cancel a plan that it did not propose")
    try:
        answer = await handle(command)
    except NotFound:
        name = getattr(command, "table", None)
        for each in (name, command.name if isinstance(command, admin.RenameTable) else None):
            if isinstance(each, str) and each not in caller.map.tables:
                raise NotFound(f"there is no table {each!r}") from None  # With no "did you mean".
        raise
    return rule.shown(caller, answer) if rule.shown else answer


# Checks.


def _of_no_table(caller: _Caller, command: object) -> None:
    pass


def _by_name(caller: _Caller, command: Any) -> None:
    if command.table is None:
        raise caller.refusal("do this for every table at once, so name one")
    caller.limit.check(command.table)


def _by_name_or_all(caller: _Caller, command: Any) -> None:
    """For a rule that has a `shown`."""
    if command.table is not None:
        caller.limit.check(command.table)


def _by_id(caller: _Caller, command: Any) -> None:
    caller.check(caller.map.table_with_id(command.table))


def _by_index(caller: _Caller, command: admin.DropIndex) -> None:
    owners = (t for t in caller.map.tables.values() for i in t.indexes if i.id == command.index)
    caller.check(next(owners, None))


def _check_new_table(caller: _Caller, command: admin.CreateTable) -> None:
    """A node's versions go on from the highest that it is given, in every table."""
    caller.limit.check(command.name)
    if (origin := command.origin) and (cluster := caller.map.cluster):
        created = (table.created for table in caller.map.tables.values())
        present = max(1000 * caller.feed.time_ms(), cluster.version_floor, *created)
        if max(origin.version, origin.table.cutover.version) > present + _AHEAD_US_MAX:
            raise caller.refusal("restore rows from the future, which would affect other tables")


def _by_both_names(caller: _Caller, command: admin.RenameTable) -> None:
    _by_id(caller, command)
    caller.limit.check(command.name)


def _check_put_hold(caller: _Caller, command: admin.PutHold) -> None:
    if command.hold.id in caller.map.holds:
        _check_release(caller, admin.ReleaseHold(command.hold.id))


def _check_release(caller: _Caller, command: admin.ReleaseHold) -> None:
    if (hold := caller.map.holds.get(command.id)) is None:
        raise NotFound("there is no such hold")
    if {table.id for table in caller.tables()}.isdisjoint(hold.tables):
        raise caller.refusal("change a hold on other tables")


def _own_hold(caller: _Caller, command: admin.PutHold) -> admin.PutHold:
    """Some of a snapshot's tables may have been dropped or renamed since it was taken."""
    own = [table.id for table in caller.tables() if not table.index_of]
    if asked := set(command.hold.tables):
        own = [id for id in own if id in asked]
    if not own:
        raise caller.refusal("hold the history of other tables")
    return admin.PutHold(replace(command.hold, tables=tuple(sorted(own))))


def _only_asks(caller: _Caller, command: admin.SetPolicy) -> None:
    if not command.changes_nothing:
        raise caller.refusal(_WHOLE_CLUSTER)


def _only_cancels(caller: _Caller, command: admin.SteerPlan) -> None:
    """Plans run one at a time, on every team's disks and network."""
    if command.action != "cancel" or command.rate is not None:
        raise caller.refusal(f"{command.action} a plan, which takes an admin of the whole cluster")


def _check_new_token(caller: _Caller, command: admin.CreateToken) -> None:
    if not caller.limit.includes(command.tables):
        raise caller.refusal("make a token for other tables, or for all")


def _check_revoked(caller: _Caller, command: admin.RevokeToken) -> None:
    if (token := caller.map.tokens.get(command.id)) is None:
        raise NotFound("there is no such token")
    if not caller.limit.includes(token.tables):
        raise caller.refusal("revoke a token for other tables")


# Answers.


def _own_entries(caller: _Caller, entries: list[Any]) -> list[Any]:
    return [each for each in entries if each.table and caller.limit.covers(each.table)]


def _own_heat(caller: _Caller, heat: Heat) -> Heat:
    return Heat(_own_entries(caller, heat.spots), heat.nodes, heat.silent)


def _own_audit(caller: _Caller, entries: list[AuditEntry]) -> list[AuditEntry]:
    """A rename or a clone belongs to both of its tables, and each sees only its own name."""

    def is_own(name: object) -> bool:
        return isinstance(name, str) and caller.limit.covers(name)

    return [
        replace(
            entry,
            table=entry.table if is_own(entry.table) else None,
            details={k: v for k, v in entry.details.items() if k not in OTHER_TABLES or is_own(v)},
        )
        for entry in entries
        if any(map(is_own, (entry.table, *map(entry.details.get, OTHER_TABLES))))
    ]


def _own_tokens(caller: _Caller, tokens: list[admin.TokenInfo]) -> list[admin.TokenInfo]:
    return [token for token in tokens if caller.limit.includes(token.tables)]


def _is_own_plan(caller: _Caller, plan: PlanInfo) -> bool:
    if not plan.moves:
        return plan.proposed_by == caller.limit.token
    return all(caller.limit.covers(move.table) for move in plan.moves)


def _own_plan(caller: _Caller, plan: PlanInfo) -> PlanInfo:
    if not _is_own_plan(caller, plan):
        raise caller.refusal(f"see plan {plan.id}, which is not for its tables alone")
    return plan


def _own_plans(caller: _Caller, plans: list[PlanInfo]) -> list[PlanInfo]:
    return [plan for plan in plans if _is_own_plan(caller, plan)]


def _own_status(caller: _Caller, status: admin.ClusterStatus) -> admin.ClusterStatus:
    """The health of its own tables. Warnings are for operators, and may name any table."""
    tables, problems = caller.tables(), _own_entries(caller, status.problems)
    partitions = sum(len(caller.map.partitions_of(table)) for table in tables)
    # Of the problems with no table, an unwell verdict names only one that stops the whole cluster.
    general = (p for p in status.problems if p.table is None and p.cause in status.verdict)
    trouble = None if status.healthy else next(general, None)
    return admin.ClusterStatus(
        healthy=not problems and not trouble,
        verdict=verdict(partitions, problems, [], trouble),
        metadata=status.metadata,
        tables=sum(not table.index_of for table in tables),
        partitions=partitions,
        nodes=status.nodes,
        routers=status.routers,
        problems=[trouble, *problems] if trouble else problems,
        indexes=_own_entries(caller, status.indexes),
    )


RULES: dict[type, Rule] = {
    admin.GetRevision: Rule(_of_no_table),
    admin.GetClock: Rule(_of_no_table),
    admin.GetStatus: Rule(_of_no_table, _own_status),
    # Tables.
    admin.CreateTable: Rule(_check_new_table),
    admin.FinishRestore: Rule(_by_id),
    admin.DropTable: Rule(_by_id),
    admin.RenameTable: Rule(_by_both_names),
    admin.SetHistory: Rule(_by_id),
    admin.SetTtl: Rule(_by_id),
    admin.SetTtlField: Rule(_by_id),
    admin.SetProperties: Rule(_by_id),
    admin.CreateIndex: Rule(_by_id),
    admin.DropIndex: Rule(_by_index),
    admin.PutHold: Rule(_check_put_hold),
    admin.ReleaseHold: Rule(_check_release),
    admin.ReportDeletion: Rule(_by_name),
    admin.ReportRepair: Rule(_by_name),
    # What is known of them.
    admin.GetAudit: Rule(_by_name_or_all, _own_audit),
    admin.ListIndexes: Rule(_by_name),
    admin.ListPartitions: Rule(_by_name),
    admin.GetHistory: Rule(_by_name),
    admin.Verify: Rule(_by_name),
    admin.GetHeat: Rule(_by_name_or_all, _own_heat),
    admin.GetSlow: Rule(_by_name_or_all, _own_entries),
    admin.GetTraffic: Rule(_by_name),
    admin.GetHeatMap: Rule(_by_name),
    admin.ListKeySpaces: Rule(_of_no_table, _own_entries),
    # Their layout.
    admin.SplitPartition: Rule(_by_name),
    admin.MergePartition: Rule(_by_name),
    admin.AlterTable: Rule(_by_name, _own_plan),
    admin.SaltKey: Rule(_by_name, _own_plan),
    admin.RekeyTable: Rule(_by_name, _own_plan),
    admin.SteerPlan: Rule(_only_cancels, _own_plan),
    admin.GetPlan: Rule(_of_no_table, _own_plan),
    admin.ListPlans: Rule(_of_no_table, _own_plans),
    admin.SetPolicy: Rule(_only_asks),
    # Tokens.
    admin.CreateToken: Rule(_check_new_token),
    admin.RevokeToken: Rule(_check_revoked),
    admin.ListTokens: Rule(_of_no_table, _own_tokens),
    admin.GetAwsSecret: Rule(_of_no_table),
}
