"""What `exist_ok` accepts."""

import pytest

from shardkv import ConditionFailed
from shardkv.internal.existing import check_matches
from shardkv.internal.tables import create_command
from tests.router.rig import Rig


def ask(made, asked):
    rig, options = Rig(), {"hash": "id:int"} | asked
    table = rig.execute(create_command("t", {"hash": "id:int"} | made)).table
    check_matches(table, len(rig.partitions()), create_command("t", options), options)


@pytest.mark.parametrize(
    ("made", "asked", "words"),
    [
        ({}, {"hash": "id:str"}, "another key"),
        ({"ttl": "2h"}, {"ttl": "1h"}, "time to live is 2h, not 1h"),
        ({}, {"ttl": "1h"}, "time to live is unlimited, not 1h"),
        ({"ttl": "1h"}, {"ttl": "never"}, "time to live is 1h, not unlimited"),
        ({"replicas": 1}, {"replicas": 3}, "replicas is 1, not 3"),
        ({"partitions": 4}, {"partitions": 8}, "fixed at 4, not fixed at 8"),
        ({}, {"partitions": 12}, "split at 64,000,000 bytes, not fixed at 12"),
        ({"partitions_per_node": 2}, {"split_size": 5000}, "2 for each node, not split at 5,000"),
    ],
)
def test_an_option_that_differs_is_named_and_one_that_is_left_out_is_not(made, asked, words):
    with pytest.raises(ConditionFailed, match=words):
        ask(made, asked)
    ask(made, made)
    ask(made, {})
