"""Debian's packages, unpacked into the user's cache. It needs no root and installs no service."""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shardkv_proto.errors import Error

_COMMAND_WITHIN_S = 600.0


def unpack(
    name: str, packages: Sequence[str], *, through_dependency: str = "", suite: str = ""
) -> Path:
    """A folder in the cache with the files of Debian packages, which appears whole or not at all.

    With `through_dependency`, the packages only point at the real ones, whose names start so.
    `suite` adds one more of Debian's suites, from the mirror that this machine uses.
    """
    with cache_lock() as cache:
        target = cache / name
        if target.exists():
            return target
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            work = Path(scratch)
            (work / "lists" / "partial").mkdir(parents=True)
            private = ["-o", f"Dir::State::Lists={work}/lists", "-o", f"Dir::Cache={work}"]
            run("apt-get", *private, "update")
            if suite:
                private += _adding(suite, work, private)
                run("apt-get", *private, "update")
            if through_dependency:
                words = run("apt-cache", *private, "depends", "--important", *packages).split()
                packages = [word for word in words if word.startswith(through_dependency)]
            run("apt-get", *private, "download", *packages, cwd=work)
            for package in work.glob("*.deb"):
                run("dpkg", "-x", str(package), str(work / "root"))
            _keep_links_within(work / "root")
            (work / "root").rename(target)
        return target


def _adding(suite: str, work: Path, private: list[str]) -> list[str]:
    """The options with which apt reads a suite beside the system's own."""
    query = ("indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    if not (mirrors := run("apt-get", *private, *query).split()):
        raise Error(f"apt knows no Debian mirror to fetch {suite} from")
    system = Path("/etc/apt/sources.list")
    known = system.read_text() if system.exists() else ""
    (work / "sources.list").write_text(f"{known}\ndeb {mirrors[0]} {suite} main\n")
    return ["-o", f"Dir::Etc::SourceList={work}/sources.list"]


def _keep_links_within(root: Path) -> None:
    """Point absolute links, such as Java's to its files in /etc, at the unpacked files."""
    for link in [path for path in root.rglob("*") if path.is_symlink()]:
        if (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(os.path.relpath(root / target.relative_to("/"), link.parent))


@contextmanager
def cache_lock() -> Iterator[Path]:
    """Parallel test workers take turns, and all but the first find the work done."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "shardkv"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = (cache / "lock").open("w")
    except OSError as error:
        raise Error(f"cannot write to {cache}: {error.strerror}") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield cache


def run(*command: str, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_COMMAND_WITHIN_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"{command[0]} failed: {error}") from error
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise Error(f"{command[0]} failed: {last_line}")
    return done.stdout
