import json
import os
import pty
import signal
from subprocess import PIPE

import click

from shardkv_deploy.testing import temporary_cluster
from tests.cli.running import Shell

HOME, OWN_SCREEN, SCREEN_BACK = b"\x1b[H", b"\x1b[?1049h", b"\x1b[?1049l"


def watched(sh, columns, lines, mark):
    """What a terminal is sent, until it has shown `mark` twice."""
    ours, theirs = pty.openpty()
    terminal = {"TERM": "xterm", "COLUMNS": str(columns), "LINES": str(lines)}
    with sh.spawn("status --watch", terminal, stdout=theirs) as watch:
        os.close(theirs)
        screen = b""
        try:
            while screen.count(mark) < 2:
                screen += os.read(ours, 65536)
        finally:
            watch.send_signal(signal.SIGINT)
        while SCREEN_BACK not in screen:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert watch.returncode == 0
    return screen


def test_a_terminal_is_redrawn_in_place_and_given_back(sh):
    screen = watched(sh, 200, 500, b"safe to stop")
    assert screen.startswith(OWN_SCREEN)
    assert max(frame.count(b"safe to stop") for frame in screen.split(HOME)) == 1


def test_a_small_terminal_gets_whole_sentences_and_cut_tables():
    with temporary_cluster(nodes=1) as cluster:
        screen = watched(Shell(SHARDKV_CLUSTER=cluster.address), 30, 7, b"5 more lines")
    frame = next(frame for frame in screen.split(HOME) if b"5 more lines" in frame)
    lines = [line.rstrip() for line in click.unstyle(frame.decode()).splitlines()]
    assert lines[0].endswith("Healthy: no tables")
    assert lines[1:3] == ["yet", ""]
    assert [(line.split()[0], line[-1]) for line in lines[3:5]] == [("node", "…"), ("node1", "…")]
    assert lines[6].startswith("… 5 more lines")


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
