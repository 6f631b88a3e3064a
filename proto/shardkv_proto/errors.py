"""The errors that callers see. Each says what the caller may do next."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec

from shardkv_proto.encoding.versions import time_of

# What msgspec raises for bytes that are not the message that it was asked to decode.
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Error(Exception):
    """The root of everything that shardkv raises."""

    exit_code = 1
    index: int | None = None  # The write that failed a transaction, if one did.

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickled without `__init__`, which may not take `args`. A pool would hang on that."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class InvalidRequest(Error):
    """The request is malformed or past a limit. Nothing was written.

    Where an expression is at fault, `code` says how, for an API that has its own words for it.
    """

    exit_code = 2

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class NotFound(Error):
    """There is no such row, table, index or plan."""

    exit_code = 3


TAKEN = "taken"


class ConditionFailed(Error):
    """A condition did not hold, or the thing already exists. Nothing was written."""

    exit_code = 4
    row: Any = None  # As the write found it, or None if there was none.
    code: str = ""  # `TAKEN` if a unique index refused the write. There is then no `row`.


class Unavailable(Error):
    """Nothing was or will be applied, so sending the request again is safe."""

    exit_code = 5


class OutcomeUnknown(Error):
    """The write may have taken effect, or may still.

    Repeating the call with `request_id=` makes it take effect once. For a transaction, `settle`
    says whether it did.
    """

    exit_code = 6
    result: Any = None  # From `transact`: what its function returned.

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class Denied(Error):
    """The caller is not authenticated, or not allowed to do this."""

    exit_code = 7


class PartialWrite(Error):
    """A bulk write stopped part-way.

    Of the rows taken from the input, `applied` were written, those in `failed` were not, and those
    in `in_doubt` may have been.
    """

    exit_code = 8

    def __init__(
        self,
        message: str,
        applied: int = 0,
        failed: Sequence[Any] = (),
        in_doubt: Sequence[Any] = (),
    ) -> None:
        super().__init__(message)
        self.applied = applied
        self.failed = list(failed)
        self.in_doubt = list(in_doubt)


class HistoryGone(Error):
    """The time that was asked for lies before a table's history. Nothing of it was returned."""

    exit_code = 9

    def __init__(self, message: str, version: int = 0) -> None:
        super().__init__(message)
        self.version = version  # The earliest that is left.

    @property
    def earliest(self) -> datetime:
        return time_of(self.version)


class Conflict(Error):
    """Another transaction or write got in this transaction's way. Nothing was written.

    Running it again, from its first read, is safe.
    """

    exit_code = 10


class ModelMismatch(Error):
    """A stored row does not fit the table's model. If a write returned it, that took effect."""

    def __init__(self, message: str, row: Any = None) -> None:
        super().__init__(message)
        self.row = row


class UnknownFormat(Error):
    """Stored data has a format version that this release cannot read."""

    def __init__(self, what: str, found: object, known: int) -> None:
        super().__init__(
            f"{what} has format version {found}, but this shardkv reads version {known}; "
            "use the release that wrote it, or a later one"
        )


def error_named(name: str, message: str) -> Error:
    """Rebuild an error that crossed the network as its class name and message."""
    kinds = (InvalidRequest, NotFound, ConditionFailed, Unavailable, OutcomeUnknown, Denied)
    return next((kind for kind in kinds if kind.__name__ == name), Error)(message)
