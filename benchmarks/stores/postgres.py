"""A PostgreSQL primary and its synchronous standby, with the settings that they come with."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import asyncpg
import psutil

from benchmarks.command import Missing
from benchmarks.stores.servers import Servers, temporary_servers
from shardkv_deploy.processes import HOST
from shardkv_proto.errors import Error

_USER = "bench"


class Postgres:
    version = ""

    def __init__(self, servers: Servers, port: int, password: str) -> None:
        self._servers, self._port, self._password = servers, port, password

    async def connect(self, **settings: str) -> Any:
        return await asyncpg.connect(
            host=HOST,
            port=self._port,
            user=_USER,
            password=self._password,
            database="postgres",
            ssl=False,
            server_settings=settings,
        )

    def pids(self) -> list[int]:
        """Each connection has a process of its own."""
        servers = self._servers.pids()
        return servers + [child.pid for pid in servers for child in psutil.Process(pid).children()]

    async def has_standby(self) -> bool:
        connection = await self.connect()
        try:
            self.version = await connection.fetchval("SHOW server_version")
            state = await connection.fetchval("SELECT sync_state FROM pg_stat_replication")
        finally:
            await connection.close()
        return bool(state == "sync")


def _programs() -> Path:
    """Debian keeps them off the PATH."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if found := shutil.which("initdb") or (installed and installed[-1]):
        return Path(found).resolve().parent
    raise Missing("cannot find PostgreSQL's initdb: install the package postgresql")


def _initialize(servers: Servers, programs: Path, password: str) -> None:
    """The standby begins as a copy of the primary's new directory."""
    root = servers.directory
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        servers.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        os.chown(root, nobody.pw_uid, nobody.pw_gid)
    (root / "password").write_text(password)
    options = [f"--username={_USER}", "--auth=scram-sha-256", "--pwfile=password", "--no-locale"]
    for command in (
        [str(programs / "initdb"), *options, "primary-data"],
        ["cp", "-Rp", "primary-data", "standby-data"],
        ["touch", "standby-data/standby.signal"],
    ):
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, **servers.account)
        if done.returncode:
            raise Error(f"{command[0]} failed: {done.stderr.strip()}")


@asynccontextmanager
async def start(connections: int) -> AsyncIterator[Postgres]:
    programs, password = _programs(), secrets.token_hex(16)
    with temporary_servers() as servers:
        _initialize(servers, programs, password)
        servers.stop_signal = signal.SIGQUIT  # It then ends its children, and frees its memory.
        servers.environment["PGPASSWORD"] = password
        port = servers.ports.claim()
        roles = {
            "primary": [f"--port={port}", "--synchronous_standby_names=*"],
            "standby": [
                f"--port={servers.ports.claim()}",
                f"--primary_conninfo=host={HOST} port={port} user={_USER}",
                "--wal_retrieve_retry_interval=100ms",
            ],
        }
        for name, options in roles.items():
            servers.commands[name] = [
                str(programs / "postgres"),
                f"-D{servers.directory / name}-data",
                f"--listen_addresses={HOST}",
                "--unix_socket_directories=",
                f"--max_connections={max(connections + 10, 100)}",
                "--log_min_messages=fatal",  # Or each conflict would cost it a line.
                *options,
            ]
            servers.start(name)
        postgres = Postgres(servers, port, password)
        await servers.until(postgres.has_standby, OSError, asyncpg.PostgresError)
        yield postgres
