"""Installs shardkv as a user would, with nothing but its declared dependencies.

These tests need a package index.
"""

import json
import os
import re
import subprocess
import sys
import venv
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

import pytest

from shardkv_deploy.processes import PortClaims

ROOT = Path(__file__).parents[2]
PACKAGES = [
    "cli/shardkv_cli",
    "client/shardkv",
    "deploy/shardkv_deploy",
    "gateway/shardkv_gateway",
    "net/shardkv_net",
    "proto/shardkv_proto",
    "router/shardkv_router",
    "server/shardkv_server",
]
# Nothing may lead back to the checkout or to another cluster.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SHARDKV_"))
}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def pip(*arguments, cwd):
    run(sys.executable, "-m", "pip", *arguments, cwd=cwd)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def install(source, folder):
    """Into a new environment. Returns the folder of its programs."""
    venv.create(folder / "venv", symlinks=True)
    pip("--python", folder / "venv/bin/python", "install", "--no-compile", source, cwd=folder)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("installed"))


@pytest.fixture
def repository():
    return f"git+{ROOT.as_uri()}"


def test_the_wheel_holds_the_packages_whole_and_nothing_else(wheel):
    """The build silently leaves out whatever .gitignore matches."""
    source = {
        path.relative_to((ROOT / package).parent).as_posix()
        for package in PACKAGES
        for path in (ROOT / package).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == source


def test_the_wheel_fetches_nothing_and_knows_no_other_store(wheel):
    outside = re.compile(r"apt-get|dpkg|aetcd|valkey|(import|from) (benchmarks|tests)\b")
    with ZipFile(wheel) as archive:
        code = [name for name in archive.namelist() if name.endswith(".py")]
        assert [name for name in code if outside.search(archive.read(name).decode())] == []
        (metadata,) = [name for name in archive.namelist() if name.endswith("/METADATA")]
        fields = message_from_bytes(archive.read(metadata))
    assert "bench" not in fields.get_all("Provides-Extra")
    assert not outside.search(str(fields.get_all("Requires-Dist")))


@pytest.mark.parametrize("source", ["wheel", pytest.param("repository", marks=pytest.mark.soak)])
def test_the_demo_runs_outside_the_checkout(source, request, tmp_path):
    if source == "wheel":
        programs = request.getfixturevalue("installed")
    else:
        programs = install(request.getfixturevalue(source), tmp_path)
    shardkv = programs / "shardkv"
    ports = PortClaims()
    port = ports.claim()
    address = f"127.0.0.1:{port}"

    try:
        run(shardkv, "demo", "--dir", "cluster", "--port", str(port), cwd=tmp_path)
        for table in "planes", "weather", "flights":
            count = run(shardkv, "scan", table, "--count", "--cluster", address, cwd=tmp_path)
            assert json.loads(count) > 1000
    finally:
        run(shardkv, "down", "--dir", "cluster", cwd=tmp_path)
        ports.release()


APP = """
import json, subprocess, sys

def test_bench(shardkv_db):
    options = ["--workload", "load,a", "--rows", "20", "--seconds", "0.01", "--json"]
    runs = subprocess.check_output([sys.executable, "-m", "shardkv_cli", "bench", *options])
    assert [run["workload"] for run in json.loads(runs)] == ["load", "a"]
"""


def test_the_fixtures_and_bench_run_from_the_wheel(installed, tmp_path):
    """pytest goes beside the environment, so that the other tests have only what is declared."""
    pip("install", "--no-compile", "--target", "runner", "pytest", cwd=tmp_path)
    (tmp_path / "runner/test_app.py").write_text(APP)
    ran = run(installed / "python", "-m", "pytest", "test_app.py", cwd=tmp_path / "runner")
    assert "1 passed" in ran


def test_all_that_chaos_needs_is_in_the_wheel(installed, tmp_path):
    run(installed / "python", "-c", "import shardkv_deploy.chaos.runner", cwd=tmp_path)


@pytest.mark.soak
def test_chaos_runs_from_the_wheel(installed, tmp_path):
    options = ["--seconds", "10", "--seed", "1", "--faults", "kill"]
    run(installed / "shardkv", "chaos", *options, cwd=tmp_path)
