import psutil
import pytest

import shardkv
from shardkv_deploy.testing import temporary_cluster


def test_a_client_at_a_peer_port_is_not_told_to_start_a_cluster():
    with temporary_cluster(nodes=1, secure=True) as cluster:
        sockets = psutil.Process(cluster.pid("router1")).net_connections()
        listening = {f"127.0.0.1:{s.laddr.port}" for s in sockets if s.status == "LISTEN"}
        (peer_port,) = listening - {cluster.address}
        token = (cluster.secrets / "admin.token").read_text()
        with (
            shardkv.connect(peer_port, ca=str(cluster.secrets / "ca.pem"), token=token) as db,
            pytest.raises(shardkv.Unavailable, match=f"no cluster at {peer_port}") as raised,
        ):
            db.tables()
    assert "shardkv up" not in str(raised.value)
