"""Transactions that a test takes through their steps, and answers that it loses."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from shardkv import OutcomeUnknown, Unavailable
from shardkv.internal.requests.commits import CommitCall
from shardkv_proto.operations import Status
from shardkv_proto.requests import Reply


def begin(db, count):
    return [db.transaction().__enter__() for _ in range(count)]


def commit(tx):
    tx.__exit__(None, None, None)


def roll_back(tx):
    error = RuntimeError("roll back")
    tx.__exit__(RuntimeError, error, None)


def values(rows):
    return {row["id"]: row["value"] for row in rows}


def _leave_in_doubt(call, items):
    call._refused(items, Reply(Status.IN_DOUBT, "lost"))
    call.fail(Unavailable("no answer"))


@contextmanager
def answer_lost():
    """The commit has its outcome, and its caller is left in doubt."""
    answered = CommitCall._answered

    def lose(call, items, reply):
        if reply.statuses[0] in (Status.RETRY, Status.IN_DOUBT):
            answered(call, items, reply)
        else:
            _leave_in_doubt(call, items)

    with patch.object(CommitCall, "_answered", lose), pytest.raises(OutcomeUnknown) as doubt:
        yield doubt


@contextmanager
def request_lost():
    """The commit reaches no node, though its caller cannot know that."""

    def lose(call, items):
        _leave_in_doubt(call, items)
        return []

    with patch.object(CommitCall, "_requests", lose), pytest.raises(OutcomeUnknown) as doubt:
        yield doubt
