"""Which releases can talk to each other.

A caller names its release and the range of protocols that it speaks in each call's metadata. It is
served if the server speaks one of them, or if it names none, as plain generated stubs do. An
upgrade can roll only between releases that share one.
"""

import re
from collections.abc import Mapping

from shardkv_proto import __version__

OLDEST = 2
NEWEST = 2

HEADER = "shardkv-protocol"
METADATA = ((HEADER, f"{OLDEST}-{NEWEST} {__version__}"),)

_VALUE = re.compile(r"([0-9]{1,9})-([0-9]{1,9}) ([\w.+!-]{1,40})", re.ASCII)


def mismatch(metadata: Mapping[str, object], caller: str) -> str:
    """Why a caller, "client" or "member", cannot be served. Empty if it can."""
    if HEADER not in metadata:
        return ""
    if not (match := _VALUE.fullmatch(str(metadata[HEADER]))):
        return f"the {HEADER} header is malformed: it is OLDEST-NEWEST RELEASE"
    theirs, ours = f"this {caller} (shardkv {match[3]})", f"the server (shardkv {__version__})"
    if int(match[2]) < OLDEST:
        return f"{theirs} is too old for {ours}: upgrade the {caller}"
    if int(match[1]) > NEWEST:
        return f"{theirs} is too new for {ours}: upgrade the server first"
    return ""
