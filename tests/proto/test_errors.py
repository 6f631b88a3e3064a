import pickle

import pytest

from shardkv_proto import errors


@pytest.mark.parametrize(
    "error",
    [
        errors.NotFound("no table 'users'"),
        errors.InvalidRequest("too deep", code="depth"),
        errors.OutcomeUnknown("no answer", request_id="5e8c"),
        errors.PartialWrite("stopped", 2, failed=[{"id": 3}], in_doubt=[{"id": 4}]),
        errors.UnknownFormat("the backup", 9, 2),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_reaches_the_parent_of_a_worker_process_whole(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
