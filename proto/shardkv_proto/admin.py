"""Commands for the controller, and their answers. Both travel as JSON.

Every command is safe to send again.
"""

from typing import Generic, TypeAlias, TypeVar, get_args

from msgspec import Struct

from shardkv_proto.records import NodeState, Table
from shardkv_proto.schema import Schema

AnswerT = TypeVar("AnswerT")


class Command(Struct, Generic[AnswerT], frozen=True, tag=True):
    """The base of all commands. Its type argument is the type of the answer."""

    @classmethod
    def answer_type(cls) -> type[AnswerT]:
        answer: type[AnswerT] = get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]
        return answer


class Revision(Struct, frozen=True):
    """A map at this revision or a later one shows everything done so far."""

    revision: int


class GetRevision(Command[Revision], frozen=True):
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


class DropTable(Command[Revision], frozen=True):
    """By id, so that a late retry cannot drop a newer table of the same name."""

    table: int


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


class ListPartitions(Command[list[PartitionInfo]], frozen=True):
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


class RouterStatus(Struct, frozen=True):
    address: str
    version: str
    controller: bool


class Problem(Struct, frozen=True):
    """Partitions of one table that are unwell for one reason, or trouble with no table."""

    unavailable: bool  # Otherwise they serve, but are short of copies.
    table: str | None
    partitions: list[int]
    cause: str
    advice: str


class ClusterStatus(Struct, frozen=True):
    healthy: bool  # Every partition is serving, with all its copies in sync.
    verdict: str  # One line.
    metadata: str
    tables: int
    partitions: int
    nodes: list[NodeStatus]
    routers: list[RouterStatus]
    problems: list[Problem]


class GetStatus(Command[ClusterStatus], frozen=True):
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


class Verify(Command[Verification], frozen=True):
    """Takes as long as reading every copy does."""

    table: str | None = None


AnyCommand: TypeAlias = GetRevision | CreateTable | DropTable | ListPartitions | GetStatus | Verify
