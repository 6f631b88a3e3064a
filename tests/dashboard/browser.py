"""Chromium, for the dashboard's tests. `python -m tests.dashboard.browser` only sets it up."""

import os
import shutil
import sys

from benchmarks.debian import cache_lock, run
from shardkv_proto.errors import Error

NAMES = ("chromium", "chromium-browser", "google-chrome")
MISSING = (
    "the tests of the dashboard's page are skipped without Chromium: install it, for example with "
    "`sudo apt-get install chromium`, or give its path in SHARDKV_CHROMIUM"
)
# It talks to the cluster on loopback, and to nothing else.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def _installed():
    return os.environ.get("SHARDKV_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)


def chromium():
    """Its path, if there is one. Root has it installed if need be."""
    if not _installed() and os.geteuid() == 0 and shutil.which("apt-get"):
        with cache_lock():
            run("apt-get", "update")
            run("apt-get", "install", "-y", "--no-install-recommends", "chromium")
    return _installed()


if __name__ == "__main__":
    try:
        if not chromium():
            print(MISSING, file=sys.stderr)
    except Error as failure:
        sys.exit(f"error: {failure}")
