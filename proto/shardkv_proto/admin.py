"""Commands for the controller, and their answers. Both travel as JSON.

Every command is safe to send again.
"""

from datetime import datetime
from typing import Annotated, Generic, Literal, TypeAlias, TypeVar, get_args

from msgspec import Meta, Struct

from shardkv_proto.access import Role
from shardkv_proto.cluster.audit import AuditEntry, Event
from shardkv_proto.cluster.backups import Origin
from shardkv_proto.cluster.plans import Measure, PlanBrief, PlanInfo, Policy
from shardkv_proto.cluster.recovery import Candidates, Trusted
from shardkv_proto.encoding.indexes import Index, IndexInfo
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import Version
from shardkv_proto.records import Hold, NodeState, Rules, Table
from shardkv_proto.reports.heat import Heat, Touch
from shardkv_proto.reports.keyspaces import HeatMap, KeySpace
from shardkv_proto.reports.queries import Compaction
from shardkv_proto.reports.slow import SHOWN_DEFAULT, Order, SlowRequest

AnswerT = TypeVar("AnswerT")


class Command(Struct, Generic[AnswerT], frozen=True, tag=True):
    """The base of all commands. Its type argument is the type of the answer."""

    @classmethod
    def answer_type(cls) -> type[AnswerT]:
        answer: type[AnswerT] = get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]
        return answer

    @property
    def changes_nothing(self) -> bool:
        """Then losing its answer leaves nothing in doubt."""
        return False

    @property
    def is_audited(self) -> bool:
        return not self.changes_nothing


class Question(Command[AnswerT], frozen=True):
    @property
    def changes_nothing(self) -> bool:
        return True


class Revision(Struct, frozen=True):
    """A map at this revision or a later one shows everything done so far."""

    revision: int


class GetRevision(Question[Revision], frozen=True):
    pass


class Created(Struct, frozen=True):
    revision: int
    table: Table
    warnings: list[str]


class CreateTable(Command[Created], frozen=True):
    name: str
    schema: Schema
    token: str  # Random, and the same on every retry.
    replicas: int | None = None
    partitions: int | None = None
    partitions_per_node: int | None = None
    split_bytes: int | None = None
    split_at: tuple[bytes, ...] = ()  # Boundaries, as positions.
    ttl_ms: int | None = None
    counters: bool = False
    origin: Origin | None = None  # For a restore. The table is then as that one, but empty.
    history_ms: int | None = None
    hold: str = ""  # For a clone: it is dropped if this hold ends before `FinishRestore`.
    indexes: tuple[Index, ...] = ()  # Ready from the start.
    rules: Rules | None = None
    protected: bool = False
    quorum_suffices: bool = False  # Otherwise it needs a node that is up for every copy.
    tags: dict[str, str] = {}
    settings: dict[str, str] = {}


class FinishRestore(Command[Revision], frozen=True):
    """Open a restored table to its users."""

    table: int


class DropTable(Command[Revision], frozen=True):
    """By id, so that a late retry cannot drop a newer table of the same name."""

    table: int


class SetHistory(Command[Revision], frozen=True):
    table: int
    history_ms: int


class SetTtl(Command[Revision], frozen=True):
    """Answered once every primary gives new rows this TTL. 0 is for ever."""

    table: int
    ttl_ms: int
    existing: bool = False  # A backfill begins, which gives it to the stored rows as well.


class SetTtlField(Command[Revision], frozen=True):
    """Answered once the backfill has begun. No field turns it off."""

    table: int
    field: str
    if_field: str | None = None  # It fails if the table has yet another.


class SetProperties(Command[Revision], frozen=True):
    """Tags and settings that it does not name stay as they are, and None removes one."""

    table: int
    tags: dict[str, str | None] = {}
    settings: dict[str, str | None] = {}
    protected: bool | None = None
    if_settings: dict[str, str | None] = {}  # It fails unless these are so, or it changes nothing.


class RenameTable(Command[Revision], frozen=True):
    """Answered once no primary takes a request that was addressed by the old names."""

    table: int
    name: str
    token: str  # Random, and the same on every retry.
    revision: int  # Of the caller's map. It fails if either table has been renamed since.
    swap: bool = False  # The table that has the name takes this one's.


class _Routine(Command[Revision], frozen=True):
    """A client gives it by itself, in the course of reading or writing rows."""

    @property
    def is_audited(self) -> bool:
        return False


class PutHold(_Routine, frozen=True):
    """Make a hold, or renew it for its `lease_s`. Renewing it as it is writes nothing."""

    hold: Hold  # Its id is random: 1 to 64 letters and digits.


class ReleaseHold(_Routine, frozen=True):
    id: str


class CreateIndex(Command[Revision], frozen=True):
    """Answered once the build has begun. It replaces an index of that name whose build failed."""

    table: int
    index: Index  # With a token.


class DropIndex(Command[Revision], frozen=True):
    index: int


class ListIndexes(Question[list[IndexInfo]], frozen=True):
    table: str


class PartitionInfo(Struct, frozen=True):
    """Nodes are given by name."""

    id: int
    start: bytes
    end: bytes
    primary: str
    replicas: list[str]
    in_sync: list[str]
    rows: int | None  # None if no copy answered.
    bytes: int | None


class ListPartitions(Question[list[PartitionInfo]], frozen=True):
    table: str


class HistoryInfo(Struct, frozen=True):
    bytes: int | None  # In one copy, retired layouts included. None if some partition is silent.
    retired_layouts: int
    holds: int


class GetHistory(Question[HistoryInfo], frozen=True):
    table: str


class NodeStatus(Struct, frozen=True):
    name: str
    address: str
    zone: str
    version: str
    state: NodeState
    replicas: int
    primaries: int
    bytes: int  # Of the rows in its copies.
    used_bytes: int  # Of its data file, in use.
    free_bytes: int
    safe_to_stop: bool  # Every partition would go on taking writes without it.
    host: str = ""
    slow: bool = False
    scrubbed_s_ago: float | None = None  # Since it last finished a pass over its data.
    history_bytes: int = 0  # Of old rows and retired layouts, which `bytes` leaves out.
    low_disk: bool = False  # So its partitions keep less history than their tables ask.
    commits: int = 0  # Of the transactions that it has coordinated since it started,
    conflicts: int = 0  # and those that ended in a conflict.
    locks: int = 0  # Rows that transactions have locked now, in the partitions that it leads.
    file_bytes: int = 0  # The size of its data file.
    reclaimable_bytes: int = 0  # What `compact` would give back, and writes will not soon need.
    compacting: float | None = None  # How far a running compaction has got, from 0 to 1.
    lock_age_s: float = 0.0  # Of the oldest of those locks, or 0 if that is under a second.
    lock_waiters: int = 0  # Writes and transactions that wait for locks of over a second.
    feeds_waiting: int = 0  # Requests of feeds that are waiting for a change.
    feed_lag_s: float = 0.0  # The age of the oldest change that a feed has read from it lately.


class RouterStatus(Struct, frozen=True):
    address: str
    version: str
    controller: bool
    dashboard: str = ""  # A URL, if it serves one.
    dynamodb: str = ""  # Likewise.


class Problem(Struct, frozen=True):
    """Partitions of one table that are unwell for one reason, or trouble with no table."""

    unavailable: bool  # Otherwise they serve, but are short of copies.
    table: str | None
    partitions: list[int]
    cause: str
    advice: str
    impact: str = ""  # What it means for calls, now and after one more failure.


class Suggestion(Struct, frozen=True):
    """Something that is worth doing, although nothing is wrong."""

    node: str
    reason: str
    command: str


class ClusterStatus(Struct, frozen=True):
    healthy: bool  # Every partition is serving or changing hands, with all its copies in sync.
    verdict: str  # One line.
    metadata: str
    tables: int
    partitions: int
    nodes: list[NodeStatus]
    routers: list[RouterStatus]
    problems: list[Problem]
    plans: list[PlanBrief] = []  # Under way, or waiting for approval.
    indexes: list[IndexInfo] = []
    suggestions: list[Suggestion] = []
    handovers: int = 0  # Partitions that are just changing hands, which calls wait for.


class GetStatus(Question[ClusterStatus], frozen=True):
    """A router that cannot reach the controller answers this itself, and says so."""


class Finding(Struct, frozen=True):
    table: str | None
    partition: int | None
    node: str
    problem: str


class Verification(Struct, frozen=True):
    ok: bool
    partitions: int
    copies: int
    rows: int
    findings: list[Finding]


class Verify(Question[Verification], frozen=True):
    """Takes as long as reading every copy does."""

    table: str | None = None
    repair: bool = False  # Where a table's only two copies differ, keep the primary's.

    @property
    def is_audited(self) -> bool:
        return self.repair


class CompactNode(Command[Compaction], frozen=True):
    """Answered once it has begun, or with the compaction that the node is running already."""

    node: str


class GetCompaction(Question[Compaction], frozen=True):
    """Takes a moment, unless that one has ended."""

    node: str
    id: str


class Compacted(Struct, frozen=True):
    node: str
    before_bytes: int  # The size of its data file.
    after_bytes: int
    history_bytes: int  # Among those that are left.


class GetHeat(Question[Heat], frozen=True):
    """The hot spots of the last few seconds, in one table or in all."""

    table: str | None = None


class GetSlow(Question[list[SlowRequest]], frozen=True):
    """The costliest requests of the last hour, in one table or in all."""

    table: str | None = None
    by: Order = "time"
    limit: int = SHOWN_DEFAULT
    among: tuple[str, ...] | None = None  # Only these tables count.


class GetTraffic(Question[list[Touch]], frozen=True):
    """The nodes' sample of a table's latest reads and writes, oldest first."""

    table: str


class ListKeySpaces(Question[list[KeySpace]], frozen=True):
    """Every table and global index, with its partitions."""


class GetHeatMap(Question[HeatMap], frozen=True):
    """A table's traffic over the last minutes. Only a router with --http keeps that."""

    table: str


class ListCandidates(Question[Candidates], frozen=True):
    """What is left of a partition that has no complete copy in sync. It reads every copy."""

    partition: int


class TrustCopy(Command[Trusted], frozen=True):
    """Go on from the copy of such a partition on one node, and give up all that it lacks."""

    partition: int
    node: str
    empty: bool = False  # Even if the node has nothing of it.


class UnsafeRecover(Command[Revision], frozen=True):
    """What a router makes of a `TrustCopy`, for the controller. No client can send it."""

    partition: int
    node: str  # A storage id, as are the next.
    unsound: tuple[str, ...]  # In sync and running, but seen to have no whole copy.
    version: int  # The highest row version that the node knows of.


class Outlook(Struct, frozen=True):
    revision: int
    plans: list[PlanBrief]
    long_dead: list[str]  # Nodes that have been down for longer than the grace period.
    problems: list[Problem] = []  # With no table.
    crowded_partitions: int = 0  # Their copies share a host or zone, and need not.
    clock_skew_ms: int = 0  # Of the member whose clock is furthest from cluster time, either way.


class GetOutlook(Question[Outlook], frozen=True):
    """What only the controller knows of the cluster's status."""


class MemberClock(Struct, frozen=True):
    name: str  # A router's is its address.
    role: Literal["node", "router"]
    host: str
    wall_ms: int | None  # None if it has not reported lately.
    skew_ms: int | None  # How far that is ahead of cluster time.


class ClockInfo(Struct, frozen=True):
    time_ms: int | None  # None until the controller has found it out.
    members: list[MemberClock]


class GetClock(Question[ClockInfo], frozen=True):
    pass


class SetClock(Command[ClockInfo], frozen=True):
    """Step cluster time to the wall clock of a node or a router."""

    member: str
    seen_ms: int  # What that clock showed the operator. If it has jumped since, the command fails.
    who: str = ""


class MakePlan(Command[PlanInfo], frozen=True):
    """Store a plan that evens out the cluster. Nothing moves until it is approved."""

    token: str  # Random, and the same on every retry.
    who: str = ""
    drain: tuple[str, ...] = ()
    by: Measure = "size"


class AlterTable(Command[PlanInfo], frozen=True):
    """Store a plan that changes the number of a table's copies."""

    table: str
    replicas: int
    token: str
    who: str = ""


class SaltKey(Command[PlanInfo], frozen=True):
    """Store a plan that spreads a hash key over buckets, or with one bucket gathers it again."""

    table: str
    prefix: bytes  # Of the key's positions.
    buckets: int
    token: str
    who: str = ""


class RekeyTable(Command[PlanInfo], frozen=True):
    """Store a plan that gives a table another key, and perhaps another policy for partitions."""

    table: str
    schema: Schema
    token: str
    who: str = ""
    partitions: int | None = None
    partitions_per_node: int | None = None
    split_bytes: int | None = None
    split_at: tuple[bytes, ...] = ()


class SteerPlan(Command[PlanInfo], frozen=True):
    plan: int
    action: Literal["approve", "pause", "resume", "cancel", "throttle"]
    who: str = ""
    rate: int | None = None  # Bytes a second, with approve or throttle.


class GetPlan(Question[PlanInfo], frozen=True):
    plan: int


class ListPlans(Question[list[PlanInfo]], frozen=True):
    pass


class PolicyInfo(Struct, frozen=True):
    policy: Policy


class SetPolicy(Command[PolicyInfo], frozen=True):
    policy: Policy | None = None  # None only asks.

    @property
    def changes_nothing(self) -> bool:
        return self.policy is None


class Reshaped(Struct, frozen=True):
    revision: int
    partitions: list[int]  # The two on either side of a split, or the one that a merge made.


class SplitPartition(Command[Reshaped], frozen=True):
    """Make a partition begin at a position, or in a hashed table at its hash."""

    table: str
    position: bytes


class MergePartition(Command[Reshaped], frozen=True):
    """Merge a partition with the next. If they lie apart, it fails and names a plan that can."""

    table: str
    partition: int
    token: str
    who: str = ""


class CreateToken(Command[Revision], frozen=True):
    """The caller makes the secret, and sends only its hash."""

    name: str
    role: Role
    digest: str
    seed: bool = False  # Set by a router, for the token in its files.
    tables: tuple[str, ...] = ()  # Names and patterns. With none, it has every table.
    expires_ms: int = 0  # By cluster time. 0 is never.


class RevokeToken(Command[Revision], frozen=True):
    """By id, so that a late retry cannot revoke a newer token of the same name."""

    id: str


class TokenInfo(Struct, frozen=True):
    id: str
    name: str
    role: Role
    tables: tuple[str, ...] = ()  # Empty for all.
    expires: datetime | None = None
    expired: bool = False


class ListTokens(Question[list[TokenInfo]], frozen=True):
    pass


class GetAwsSecret(Question[str], frozen=True):
    """Takes the token itself, so that no admin can get the secret of another's."""

    token: str


class GetAudit(Question[list[AuditEntry]], frozen=True):
    """Oldest first."""

    since_us: Version = 0
    table: str | None = None


class ReportDeletion(_Routine, frozen=True):
    """Adds the end of a range deletion to its entry in the audit trail."""

    table: str
    id: str  # That its steps had.
    is_filtered: bool
    is_whole: bool  # It had no prefix or bound.
    rows: Annotated[int, Meta(ge=0, le=INT_MAX)]


class ReportRepair(_Routine, frozen=True):
    """Adds the end of an index's repair to its entry in the audit trail."""

    table: str
    id: str  # That its steps had.
    index: str
    repaired: Annotated[int, Meta(ge=0, le=INT_MAX)]


class RecordEvent(Command[Revision], frozen=True):
    """What a server tells the controller, for the audit trail. No client can send it."""

    event: Event


TokenCommand: TypeAlias = CreateToken | RevokeToken | ListTokens
PlanCommand: TypeAlias = (
    MakePlan | AlterTable | SaltKey | RekeyTable | SteerPlan | GetPlan | ListPlans | SetPolicy
)
LayoutCommand: TypeAlias = GetOutlook | PlanCommand | SplitPartition | MergePartition
HoldCommand: TypeAlias = PutHold | ReleaseHold
ClockCommand: TypeAlias = GetClock | SetClock
IndexCommand: TypeAlias = CreateIndex | DropIndex | ListIndexes
AnyCommand: TypeAlias = (
    GetRevision
    | CreateTable
    | DropTable
    | SetHistory
    | SetTtl
    | SetTtlField
    | SetProperties
    | RenameTable
    | HoldCommand
    | ListPartitions
    | GetHistory
    | GetStatus
    | Verify
    | CompactNode
    | GetCompaction
    | GetHeat
    | GetSlow
    | GetTraffic
    | ListKeySpaces
    | GetHeatMap
    | LayoutCommand
    | TokenCommand
    | GetAwsSecret
    | ClockCommand
    | IndexCommand
    | FinishRestore
    | ListCandidates
    | TrustCopy
    | GetAudit
    | ReportDeletion
    | ReportRepair
)
