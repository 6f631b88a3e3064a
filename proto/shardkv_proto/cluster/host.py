"""Which machine a process runs on."""

import socket
from pathlib import Path

from xxhash import xxh3_64_hexdigest

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def boot_id() -> str:
    """Names this run of the machine, which its elapsed time counts from. Empty if nothing does."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""


def host_id() -> str:
    """Containers share their kernel's boot id, while clones of one image each get their own."""
    identity = boot_id() or socket.gethostname()
    return xxh3_64_hexdigest(identity.encode())[:8]
