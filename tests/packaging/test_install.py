"""Installs shardkv as a user would, with nothing but its declared dependencies.

These tests need a package index.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest

from shardkv_deploy.processes import Ports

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


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_the_demo_runs_outside_the_checkout(source, request, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python, shardkv = tmp_path / "venv/bin/python", tmp_path / "venv/bin/shardkv"
    pip(
        "--python", python, "install", "--no-compile", request.getfixturevalue(source), cwd=tmp_path
    )
    ports = Ports()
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
