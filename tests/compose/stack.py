"""Drives the shipped compose file, as a project of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from shardkv_deploy.processes import PortClaims
from tests.waiting import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
PROJECT = "shardkv-test"
_PORTS = PortClaims()


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}: exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def _free_ports():
    names = ("ROUTER1", "ROUTER2", "DASHBOARD1", "DASHBOARD2", "DYNAMODB1", "DYNAMODB2")
    return {f"SHARDKV_{name}_PORT": str(_PORTS.claim()) for name in names}


def _compose_command():
    assert shutil.which("docker"), "these tests need Docker with Compose"
    plugin = subprocess.run(["docker", "compose", "version"], capture_output=True)
    return ["docker", "compose"] if plugin.returncode == 0 else ["docker-compose"]


class Stack:
    """Routers take free ports, unless their variables are set. Empty ones mean the defaults."""

    def __init__(self, *overlays):
        files = [word for name in ("compose.yaml", *overlays) for word in ("-f", DEPLOY / name)]
        self._compose = [*_compose_command(), *files, "-p", PROJECT]
        offline = {"SHARDKV_OFFLINE": "1"} if (DEPLOY / "wheels").exists() else {}
        self._env = _free_ports() | offline | os.environ
        for name in ("SHARDKV_CLUSTER", "SHARDKV_CA", "SHARDKV_TOKEN"):
            self._env.pop(name, None)
        self.dashboards = {
            f"router{n + 1}": self._env[f"SHARDKV_DASHBOARD{n + 1}_PORT"] or str(7480 + n)
            for n in (0, 1)
        }
        self.dynamodb = {
            f"router{n + 1}": self._env[f"SHARDKV_DYNAMODB{n + 1}_PORT"] or str(8000 + n)
            for n in (0, 1)
        }
        first, second = self._env["SHARDKV_ROUTER1_PORT"], self._env["SHARDKV_ROUTER2_PORT"]
        if first:
            self._env["SHARDKV_CLUSTER"] = f"127.0.0.1:{first}"
        self.ports = {"router1": first or "7400", "router2": second or "7401"}

    def compose(self, *arguments):
        return run(*self._compose, *arguments, env=self._env, input="")

    def sign_in(self, ca, token):
        self._env |= {"SHARDKV_CA": str(ca), "SHARDKV_TOKEN": token}

    def shardkv(self, *arguments, stdin=""):
        """Run the command on the host."""
        command = [sys.executable, "-m", "shardkv_cli", *arguments]
        return run(*command, env=self._env, input=stdin, timeout=90)

    def status(self):
        return json.loads(self.shardkv("status", "--json"))

    def containers(self):
        """What `docker inspect` says of each service's container."""
        label = f"label=com.docker.compose.project={PROJECT}"
        ids = run("docker", "ps", "--all", "--quiet", "--filter", label).split()
        found = json.loads(run("docker", "inspect", *ids))
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in found}

    def health(self):
        servers = {name: each for name, each in self.containers().items() if name != "secrets"}
        return {name: each["State"]["Health"]["Status"] for name, each in servers.items()}

    def wait_healthy(self):
        wait_until(lambda: set(self.health().values()) == {"healthy"}, timeout=120)
        self.shardkv("status", "--wait-healthy", "--timeout", "60")

    def up(self, *options):
        self.compose(*options, "up", "-d")
        self.wait_healthy()

    def grow(self):
        self.up("--profile", "grow")
        wait_until(lambda: [node["state"] for node in self.status()["nodes"]] == ["up"] * 4)

    def down(self, *options):
        self.compose("--profile", "grow", "down", *options)
