"""Whole runs of chaos, on real processes."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
from kazoo.client import KazooClient

from shardkv_deploy.chaos.faults import FAULTS, schedule, select
from shardkv_deploy.chaos.runner import run_chaos
from shardkv_deploy.chaos.workloads import WORKLOADS


def with_zookeeper_faults(ensemble, faults):
    @contextmanager
    def kill_leader(bed, random):
        leaders = [member for member in range(3) if ensemble.mode(member) == "leader"]
        member = leaders[0] if leaders else 0
        ensemble.kill(member)
        yield f"member {member}"
        ensemble.start(member)

    return faults | {"kill-zookeeper": kill_leader}


def explain(report):
    timeline = [f"{event.seconds} {event.time} {event.text}" for event in report.timeline]
    return "\n".join([*report.problems, *timeline, f"evidence: {report.evidence}"])


def znodes(ensemble, path):
    with closing(KazooClient(ensemble.hosts)) as client:
        client.start()
        try:
            client.sync(path)
            return client.get_children(path)
        finally:
            client.stop()


@pytest.mark.parametrize(
    ("seed", "words"),
    [
        (113, ["kill-nodes", "freeze-primary", "cut-controller", "cut-link"]),
        pytest.param(
            189,
            ["cut-primary", "kill-primary", "freeze-controller", "stop-primary"],
            marks=pytest.mark.soak,
        ),
    ],
)
def test_seeded_chaos(ensemble, seed, words):
    faults = with_zookeeper_faults(ensemble, select(words, zookeeper=True))
    assert {planned.fault for planned in schedule(seed, 16, list(faults))} == faults.keys()
    report = run_chaos(seed=seed, seconds=16, faults=faults, zookeeper=f"{ensemble.hosts}/seeded")
    assert report.ok, explain(report)
    assert report.evidence is None
    assert sum(report.changes.values()) > 0
    assert znodes(ensemble, "/seeded") == []


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(100, 106))
def test_long_chaos(ensemble, seed):
    faults = with_zookeeper_faults(ensemble, FAULTS)
    nodes = 3 + seed % 3
    report = run_chaos(seed=seed, seconds=120, faults=faults, nodes=nodes, zookeeper=ensemble.hosts)
    assert report.ok, explain(report)
    assert report.changes["splits"] and report.changes["merges"]
    assert report.changes["moves"] or nodes == 3


@pytest.mark.parametrize(
    ("fault", "sign"),
    [
        ("damaged-page", r"node\d noticed: "),
        ("old-directory", r"node\d noticed: .* old"),
        pytest.param("slow-node", r"node\d was found slow", marks=pytest.mark.soak),
    ],
)
def test_a_bad_machine_is_noticed(fault, sign):
    faults, workloads = {fault: FAULTS[fault]}, {"inserts": WORKLOADS["inserts"]}
    report = run_chaos(seed=1, seconds=3, faults=faults, workloads=workloads, nodes=3)
    assert report.ok, explain(report)
    assert any(re.match(sign, event.text) for event in report.timeline), explain(report)


def test_planted_damage_fails_a_run(tmp_path, monkeypatch):
    @contextmanager
    def tamper(bed, random):
        with bed.connect() as db:
            db.table("counters").update(0, add={"n": 1000}, upsert=True)
        yield "counter 0"

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    counters = {"counters": WORKLOADS["counters"]}
    report = run_chaos(seed=1, seconds=2, faults={"tamper": tamper}, workloads=counters)
    assert not report.ok
    assert report.problems[0].startswith("counters: counter 0 is ")
    history = Path(report.evidence, "counters.jsonl").read_text().splitlines()
    assert len(history) == sum(report.calls["counters"].values()) > 0
    assert {"caller", "key", "outcome", "start", "end"} < json.loads(history[0]).keys()


@contextmanager
def command(folder, *arguments):
    with subprocess.Popen(
        [sys.executable, "-m", "shardkv_cli", "chaos", *arguments],
        env=os.environ | {"TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_run_in_which_too_little_happened_fails(tmp_path):
    with command(tmp_path, "--seconds", "1", "--json") as process:
        report = json.loads(process.communicate()[0])
    assert process.returncode == 1
    assert report["problems"] == ["too little happened: there was no time for a fault"]
    assert list(tmp_path.iterdir()) == [Path(report["evidence"])]
    kept = {path.name for path in Path(report["evidence"]).iterdir()}
    assert {"report.json", "registers.jsonl", "node1.log", "router1.log"} < kept


def test_ctrl_c_leaves_nothing_behind(tmp_path, ensemble):
    zookeeper = f"{ensemble.hosts}/parent"
    with command(tmp_path, "--faults", "freeze-primary", "--zookeeper", zookeeper) as process:
        assert any("freeze-primary: node" in line for line in process.stdout)
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) >= 5
        assert len(znodes(ensemble, "/parent")) == 1
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert psutil.wait_procs(children, timeout=30)[1] == []
    assert list(tmp_path.iterdir()) == []
    assert znodes(ensemble, "/parent") == []


@pytest.mark.parametrize(
    "arguments", [["--faults", "flood"], ["--nodes", "2"], ["--zookeeper", "no port"]]
)
def test_bad_options_are_refused(tmp_path, arguments):
    with command(tmp_path, *arguments) as process:
        assert "error: " in process.communicate()[1]
    assert process.returncode == 2
    assert list(tmp_path.iterdir()) == []
