import json
import os
import pty
import signal
from subprocess import PIPE

from shardkv_deploy.testing import temporary_cluster
from tests.cli.running import Shell

HOME, OWN_SCREEN, SCREEN_BACK = b"\x1b[H", b"\x1b[?1049h", b"\x1b[?1049l"


def test_a_terminal_is_redrawn_in_place_and_given_back(sh):
    ours, theirs = pty.openpty()
    # The status grows with what other tests leave in the cluster, and must not wrap or be cut off.
    terminal = {"TERM": "xterm", "COLUMNS": "200", "LINES": "500"}
    with sh.spawn("status --watch", terminal, stdout=theirs) as watch:
        os.close(theirs)
        screen = b""
        try:
            while screen.count(b"safe to stop") < 2:
                screen += os.read(ours, 65536)
        finally:
            watch.send_signal(signal.SIGINT)
        while SCREEN_BACK not in screen:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert watch.returncode == 0
    assert screen.startswith(OWN_SCREEN)
    assert all(frame.count(b"safe to stop") <= 1 for frame in screen.split(HOME))


def test_a_watch_outlasts_an_outage_and_ends_with_its_reader():
    with temporary_cluster(nodes=1) as cluster:
        shell = Shell(SHARDKV_CLUSTER=cluster.address)
        with shell.spawn("status --watch --json --timeout 1", stdout=PIPE) as watch:
            looks = map(json.loads, watch.stdout)
            assert any(look["healthy"] for look in looks)
            cluster.kill("router1")
            assert any(look["verdict"].startswith("no answer") for look in looks)
            cluster.start("router1")
            assert any(look["healthy"] for look in looks)
    assert watch.returncode == 0


def test_watching_is_not_waiting(sh):
    assert "not both" in sh.error("status --watch --wait-healthy")
