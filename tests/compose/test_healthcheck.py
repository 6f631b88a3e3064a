"""The containers' health check, against processes on this machine. It needs no Docker."""

import subprocess
import sys

from shardkv_deploy.testing import temporary_cluster
from tests.compose.stack import DEPLOY
from tests.waiting import wait_until


def complaint(address):
    command = [sys.executable, "-I", "-S", DEPLOY / "healthcheck.py", address.rpartition(":")[2]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr


def test_healthy_means_in_touch_with_the_metadata():
    with temporary_cluster(nodes=1) as cluster:
        router, node = cluster.address_of("router1"), cluster.address_of("node1")
        assert complaint(router) == complaint(node) == ""

        cluster.kill("router1")
        assert "no answer on port" in complaint(router)
        wait_until(lambda: "not in touch" in complaint(node))

        cluster.start("router1")
        wait_until(lambda: complaint(node) == "")
