import pytest

import shardkv
from shardkv_deploy.testing import temporary_cluster
from shardkv_net.credentials import Credentials
from shardkv_net.feed import introduce


async def test_a_client_at_a_peer_port_is_not_told_to_start_a_cluster():
    with temporary_cluster(nodes=1, secure=True) as cluster:
        credentials = Credentials.of_client("", cluster.secrets / "ca.pem")
        peer_port = (await introduce(cluster.address, credentials)).peer_address
        token = (cluster.secrets / "admin.token").read_text()
        with (
            shardkv.connect(peer_port, ca=str(cluster.secrets / "ca.pem"), token=token) as db,
            pytest.raises(shardkv.Unavailable, match=f"no cluster at {peer_port}") as raised,
        ):
            db.tables()
    assert "shardkv up" not in str(raised.value)
