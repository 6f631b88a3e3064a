import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest

from benchmarks import report
from benchmarks.growth.conditions import conditions
from benchmarks.growth.controller import controller
from benchmarks.growth.findings import Scale
from benchmarks.growth.sampling import sampling
from benchmarks.results import Machine, Pass, Results
from shardkv_deploy.bench.driver import Latency, Measurement

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the comparison needs Linux")


def run(workload, rate, p50=1.0):
    return Measurement(
        workload=workload,
        callers=64,
        unit="ops",
        count=rate,
        seconds=1,
        per_second=rate,
        latency_ms=Latency(p50, 9, 9, 9),
        client_cpu_us=1,
        server_cpu_us=1,
    )


def test_the_report_judges_medians_in_the_right_direction(tmp_path):
    runs = {
        "shardkv": [run("c", 100), run("c", 900), run("c", 950), run("lone-get", 1, p50=0.2)],
        "etcd": [run("c", 30), run("lone-get", 1)],
        "valkey": [run("c", 1_000)],
    }
    one = Pass(0, runs, {"shardkv": [2.0], "etcd": [1.0]})
    saved = tmp_path / "comparison.json"
    saved.write_bytes(msgspec.json.encode(Results("make bench", Machine.here(), 1, {}, [one])))
    report.publish(saved)

    text = saved.with_suffix(".md").read_text("utf-8").replace("\N{MULTIPLICATION SIGN}", "x")
    assert (
        "900 (100 to 950) | 30.0 | 1,000 | 30.00x | ≥ 15x: met | ≥ 25x and past Valkey: missed"
        in text
    )
    assert "0.20x | ≤ 0.25x: met | ≤ 0.1x: missed" in text
    assert "2.00x | ≤ 0.7x: missed | ≤ 0.4x: missed" in text
    bars = ElementTree.parse(saved.with_suffix(".svg")).findall("{*}rect[@height='15']")
    assert float(bars[0].get("width")) / float(bars[1].get("width")) == pytest.approx(30, abs=0.5)


SYNCS = """
import lmdb, msgspec, os, sys
from benchmarks.slow_sync import SlowSyncs
os.chdir(sys.argv[1])
environment = lmdb.open("lmdb", lib_version=0)
plain = os.open("plain", os.O_CREAT | os.O_WRONLY)
slow = SlowSyncs(0.001)
os.pwrite(plain, b"no sync", 0)
os.fsync(plain)
with environment.begin(write=True) as transaction:
    transaction.put(b"key", b"value")
print(msgspec.json.encode(slow.check([os.getpid()])).decode())
os.open("unseen", os.O_CREAT | os.O_WRONLY | os.O_DSYNC)
slow.check([os.getpid()])
"""


def test_every_kind_of_sync_is_held_or_refused(tmp_path):
    command = [sys.executable, "-c", SYNCS, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if "cannot slow syncs" in done.stderr:
        pytest.skip("this kernel has no seccomp notifications")
    held = json.loads(done.stdout)
    assert (held["syncs"], held["synced_writes"]) == (2, 1)
    assert "unseen are synced without the delay" in done.stderr


async def test_the_simulated_controller_plans_and_fails_over():
    findings = {each.what: each.value async for each in controller(Scale(0.01, 1, 1))}
    assert findings["its metadata writes"] >= 1


async def test_conditions_are_measured_beside_plain_calls():
    """It raises if an add is lost, or a scan returns a wrong row."""
    plain, guarded, share, *scans = [each async for each in conditions(Scale(0.002, 0.02, 1))]
    assert share.value == pytest.approx(100 * guarded.value / plain.value)
    assert [each.unit for each in scans] == ["rows/s", "rows read/s"]


async def test_the_lone_core_serves_every_kind_of_request():
    """It raises unless every row is served."""
    units = [each.unit async for each in sampling(Scale(0.01, 1, 1))]
    assert units == ["µs/row", "% more"] * 4
