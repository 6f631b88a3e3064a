"""What a caller is told when the answer to an admin command is lost."""

import pytest

from shardkv import OutcomeUnknown, Unavailable
from shardkv.internal.connection import Connection
from shardkv_net.feed import MapFeed
from shardkv_proto import admin


@pytest.mark.parametrize(
    ("command", "error"),
    [
        (admin.GetStatus(), Unavailable),
        (admin.GetHeat(None), Unavailable),
        (admin.GetTraffic("t"), Unavailable),
        (admin.GetOutlook(), Unavailable),
        (admin.ListKeySpaces(), Unavailable),
        (admin.SetPolicy(None), Unavailable),
        (admin.SetPolicy("auto"), OutcomeUnknown),
        (admin.DropTable(1), OutcomeUnknown),
    ],
)
async def test_only_a_change_is_left_in_doubt(command, error):
    async def lose_the_answer(message):
        raise OutcomeUnknown("the connection broke")

    with pytest.raises(error):
        await Connection(MapFeed(), None, lose_the_answer, timeout=0.01).admin(command)
