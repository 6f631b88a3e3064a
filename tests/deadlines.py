"""Calls that are meant to run out of time, on a machine of any speed.

A client with a short timeout will not do. It may not connect in time, and a refusal that is slow to
come leaves its write in doubt.
"""

from contextlib import contextmanager
from unittest.mock import patch

from shardkv.internal.requests.calls import Call


@contextmanager
def giving_up(reason="", *, refusals=1):
    """For calls that are refused: their time is up between two attempts, once `reason` is given."""
    resume = Call._resume

    def resume_or_time_out(call):
        if call._pauses >= refusals and reason in call._reason and not call._flights:
            call._time_out()
        else:
            resume(call)

    with patch.object(Call, "_resume", resume_or_time_out):
        yield


@contextmanager
def hurried(db, seconds):
    """For calls that get no answer: a short timeout, on a client that has connected already."""
    connection = db._driver.connection()
    with (
        patch.object(connection, "_timeout", seconds),
        patch.object(connection.dispatcher.network, "timeout", seconds),
    ):
        yield
