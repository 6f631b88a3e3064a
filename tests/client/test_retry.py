import pytest

from shardkv import ConditionFailed, InvalidRequest, NotFound, OutcomeUnknown, Unavailable
from shardkv.internal.retry import Again, WriteRetries, parse_name, pause_seconds
from shardkv_proto.operations import Kind, Outcome, Status, Write

ID, NEW_ID = b"1" * 16, b"2" * 16
WRITE, OTHER = Write(3, b"k", Kind.PUT, b""), Write(4, b"l", Kind.PUT, b"")


def after(*statuses, resent=False):
    retries = WriteRetries(ID, resent=resent)
    for status in statuses:
        retries.answered(WRITE, Outcome(status))
    return retries


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        (Status.RETRY, Again.AFTER_PAUSE),
        (Status.IN_DOUBT, Again.AFTER_PAUSE),
        (Status.NO_ROOM, Again.AT_ONCE),
        (Status.EXPIRED, Again.NEW_ID),
    ],
)
def test_what_follows_a_first_attempt(status, verdict):
    assert after().answered(WRITE, Outcome(status)) is verdict
    assert after().refused(WRITE, status, "") is verdict


def test_refusals_alone_are_a_definite_failure():
    error = Unavailable("late")
    assert after(Status.RETRY, Status.NO_ROOM, Status.EXPIRED).give_up(WRITE, error) is error


@pytest.mark.parametrize("retries", [after(Status.IN_DOUBT, Status.RETRY), after(resent=True)])
def test_nothing_but_a_logged_outcome_lifts_a_doubt(retries):
    for verdict in (
        retries.give_up(WRITE, Unavailable("late")),
        retries.answered(WRITE, Outcome(Status.EXPIRED)),
        retries.refused(WRITE, Status.INVALID, "malformed"),
    ):
        assert type(verdict) is OutcomeUnknown
        assert parse_name(verdict.request_id) == (ID, 3, "")
    assert retries.answered(WRITE, Outcome(Status.OK, 9)) == Outcome(Status.OK, 9)
    assert type(retries.answered(WRITE, Outcome(Status.NOT_FOUND))) is NotFound
    assert type(retries.answered(WRITE, Outcome(Status.CONDITION_FAILED))) is ConditionFailed
    assert type(retries.answered(WRITE, Outcome(Status.INVALID))) is InvalidRequest


def test_doubts_and_new_names_are_each_writes_own():
    retries = after(Status.IN_DOUBT)
    assert retries.answered(OTHER, Outcome(Status.EXPIRED)) is Again.NEW_ID
    retries.renew([OTHER], NEW_ID)
    assert (retries.request_id(WRITE), retries.request_id(OTHER)) == (ID, NEW_ID)
    retries.answered(OTHER, Outcome(Status.IN_DOUBT))
    assert parse_name(retries.give_up(OTHER, Unavailable()).request_id) == (NEW_ID, 4, "")


def test_pauses_double_up_to_a_cap():
    assert [pause_seconds(n) for n in (0, 1, 4, 5, 10**6)] == [0.002, 0.004, 0.032, 0.04, 0.04]


@pytest.mark.parametrize("name", ["", "mine", "0" * 32, "0" * 32 + "-9999999999", 7])
def test_a_made_up_request_id_is_refused(name):
    with pytest.raises(InvalidRequest, match="request id"):
        parse_name(name)
