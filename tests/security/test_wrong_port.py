import pytest

import shardkv
from shardkv_net.credentials import Credentials
from shardkv_net.feed import introduce


async def test_a_client_at_a_peer_port_is_not_told_to_start_a_cluster(secured):
    credentials = Credentials.of_client("", secured.ca)
    peer_port = (await introduce(secured.cluster.address, credentials)).peer_address
    with (
        shardkv.connect(peer_port, ca=secured.ca, token=secured.tokens["admin"]) as db,
        pytest.raises(shardkv.Unavailable, match=f"no cluster at {peer_port}") as raised,
    ):
        db.tables()
    assert "shardkv up" not in str(raised.value)
