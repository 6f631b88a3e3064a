"""A real S3 server on loopback, for tests: OpenStack Swift, with its S3 middleware.

Debian's packages are unpacked into the user's cache, which needs no root and installs no service,
and Debian's own Python runs them. `python -m tests.swift` does only that set-up.
"""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.debian import unpack
from shardkv_proto.errors import Error

BUCKET = "backups"
OWNER = {"AWS_ACCESS_KEY_ID": "test:owner", "AWS_SECRET_ACCESS_KEY": "the-owners-secret"}
STRANGER = {"AWS_ACCESS_KEY_ID": "test:stranger", "AWS_SECRET_ACCESS_KEY": "the-strangers-secret"}

_PYTHON = "/usr/bin/python3"
_PACKAGES = ["liberasurecode1", "libxslt1.1"] + [
    f"python3-{name}"
    for name in (
        *("swift", "pyeclib", "eventlet", "greenlet", "dnspython", "lxml", "netifaces"),
        *("xattr", "cffi", "cffi-backend", "pastedeploy", "six", "pkg-resources", "cryptography"),
    )
]


def files() -> Path:
    return unpack("swift", _PACKAGES)


@contextmanager
def swift(folder: Path) -> Iterator[str]:
    """Yields its URL. It has no buckets yet."""
    libraries = files() / "usr" / "lib"
    environment = {
        "PYTHONPATH": str(libraries / "python3" / "dist-packages"),
        "LD_LIBRARY_PATH": str(libraries / sysconfig.get_config_var("MULTIARCH")),
        "EVENTLET_NO_GREENDNS": "yes",
    }
    command = [_PYTHON, "-P", str(Path(__file__).with_name("swift_server.py")), str(folder)]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        ) as server,
    ):
        try:
            if not (port := server.stdout.readline()):
                raise Error(f"Swift did not start: {(folder / 'log').read_text()}")
            yield f"http://127.0.0.1:{int(port)}"
        finally:
            server.kill()


def use(monkeypatch, url: str) -> None:
    """Every AWS setting of this process and its children is then ours, and none the user's."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    unread = dict.fromkeys(
        ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull
    )
    own = {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    for name, value in (OWNER | unread | own).items():
        monkeypatch.setenv(name, value)


if __name__ == "__main__":
    try:
        files()
    except Error as error:
        print(f"The tests of S3 will be skipped: {error}", file=sys.stderr)
