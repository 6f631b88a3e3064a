"""When a write is sent again, and what its caller is told. No I/O and no clock.

A write is named by a request id and an ordinal, and takes effect once under that name. So it may
be sent any number of times, as long as it keeps its name while any attempt is in doubt. From then
on only an outcome from the log can say what happened: a refusal speaks for its own attempt alone.

A write has one attempt out at a time. One that the driver stops waiting for is IN_DOUBT.
"""

import re
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from shardkv.values import row_of
from shardkv_proto.errors import (
    ConditionFailed,
    Conflict,
    Denied,
    Error,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
)
from shardkv_proto.limits import OUTCOME_RETENTION_MS
from shardkv_proto.operations import Detail, Outcome, Status

PAUSE_SECONDS_MIN = 0.002
PAUSE_SECONDS_MAX = 0.040

_TOO_OLD = (
    f"this request id is over {OUTCOME_RETENTION_MS // 60_000} minutes old, so its outcome is no "
    "longer known: read the row to find out"
)

ERRORS: dict[int, type[Error]] = {
    Status.NOT_FOUND: NotFound,
    Status.CONDITION_FAILED: ConditionFailed,
    Status.INVALID: InvalidRequest,
    Status.DENIED: Denied,
    Status.CONFLICT: Conflict,
}


class Again(Enum):
    AFTER_PAUSE = auto()
    AT_ONCE = auto()
    NEW_ID = auto()  # Adopt the node's clock, `renew` the write's request id, and then pause.


# The write took effect, or its caller gets this error, or it is sent again.
Verdict: TypeAlias = Outcome | Error | Again


class Named(Protocol):
    """A write, or a transaction."""

    @property
    def ordinal(self) -> int: ...


W = TypeVar("W", bound=Named)


class Home(NamedTuple):
    """The row at whose partition a transaction's outcome is logged."""

    table: int
    layout: int
    position: bytes  # Plain, by that layout's key.

    def __str__(self) -> str:
        return f"{self.table}-{self.layout}-{self.position.hex()}"


class Name(NamedTuple):
    """What an `OutcomeUnknown.request_id` spells."""

    request_id: bytes
    ordinal: int
    fingerprint: str = ""  # Of what was written under it. A transaction's ends in its home.

    @property
    def home(self) -> Home | None:
        if "-" not in self.fingerprint:
            return None
        _, table, layout, position = self.fingerprint.split("-")
        return Home(int(table), int(layout), bytes.fromhex(position))

    def __str__(self) -> str:
        return f"{self.request_id.hex()}-{self.ordinal}-{self.fingerprint}".rstrip("-")


def pause_seconds(pauses_so_far: int) -> float:
    return min(PAUSE_SECONDS_MIN * (1 << min(pauses_so_far, 8)), PAUSE_SECONDS_MAX)


class WriteRetries(Generic[W]):
    """What is known about the attempts of writes that set out under one request id."""

    def __init__(
        self,
        request_id: bytes,
        *,
        resent: bool = False,
        fingerprint: Callable[[W], str] = lambda write: "",
        what: str = "write",
    ) -> None:
        """With `resent`, the id is the caller's: that of an earlier call which ended in doubt."""
        self._request_id = request_id
        self._resent = resent
        self._what = what
        self._fingerprint = fingerprint
        self._in_doubt: set[int] = set()
        self._renewed: dict[int, bytes] = {}

    def request_id(self, write: W) -> bytes:
        return self._renewed.get(write.ordinal, self._request_id)

    def renew(self, writes: Iterable[W], request_id: bytes) -> None:
        self._renewed.update((write.ordinal, request_id) for write in writes)

    def in_doubt(self, write: W) -> bool:
        return self._resent or write.ordinal in self._in_doubt

    def answered(self, write: W, outcome: Outcome) -> Verdict:
        """Judge the outcome that a node gave for this one write."""
        status = outcome.status
        if status == Status.OK:
            return outcome
        if status in ERRORS:
            return error_of(outcome)
        if status == Status.NO_ROOM:
            return Again.AT_ONCE
        if status == Status.EXPIRED:
            if self.in_doubt(write):
                return self.unknown(write, _TOO_OLD)
            return Again.NEW_ID
        if status not in (Status.RETRY, Status.FUTURE):  # A node that is down may know `seen`.
            self._in_doubt.add(write.ordinal)
        return Again.AFTER_PAUSE

    def refused(self, write: W, status: int, message: str) -> Verdict:
        """Judge a status that stands for a whole request, and so is not from the log."""
        if status in ERRORS:
            return self.give_up(write, ERRORS[status](message))
        return self.answered(write, Outcome(status, 0, message.encode()))

    def give_up(self, write: W, error: Error) -> Error:
        """What the caller is told when `error`, such as the deadline, ends the attempts."""
        return self.unknown(write, str(error)) if self.in_doubt(write) else error

    def unknown(self, write: W, reason: str) -> OutcomeUnknown:
        name = Name(self.request_id(write), write.ordinal, self._fingerprint(write))
        return OutcomeUnknown(f"the {self._what} may or may not take effect: {reason}", str(name))


def numbered_write(index: int) -> str:
    return f"write {index} of the transaction, counting from 0,"


def error_of(outcome: Outcome) -> Error:
    message, detail = outcome.value.decode(errors="replace"), outcome.detail or Detail()
    if detail.index is not None:
        message = f"{numbered_write(detail.index)} failed: {message}"
    error = ERRORS[outcome.status](message)
    error.index = detail.index
    if isinstance(error, ConditionFailed):
        error.row = row_of(detail.old) if detail.old else None
    if isinstance(error, ConditionFailed | InvalidRequest):
        error.code = detail.code
    return error


def parse_name(name: object) -> Name:
    home = r"-[0-9]{1,18}-[0-9]{1,9}-(?:[0-9a-f]{2}){1,500}"
    pattern = r"([0-9a-f]{32})-([0-9]{1,9})(?:-([0-9a-f]{32}(?:" + home + ")?))?"
    match = re.fullmatch(pattern, name) if isinstance(name, str) else None
    if not match:
        raise InvalidRequest(f"{name!r} is not the request id of a write with an unknown outcome")
    return Name(bytes.fromhex(match[1]), int(match[2]), match[3] or "")
