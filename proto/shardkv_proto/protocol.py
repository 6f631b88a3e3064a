"""What a caller can ask for, and which releases can talk to each other.

A caller names its release and the range of protocols that it speaks when it connects. It is served
if the server speaks one of them, or if it names none, as gRPC stubs do. An upgrade can roll only
between releases that share one.
"""

import re
from enum import StrEnum

from shardkv_proto import __version__

OLDEST = 2
NEWEST = 2

HEADER = "shardkv-protocol"
OURS = f"{OLDEST}-{NEWEST} {__version__}"

_VALUE = re.compile(r"([0-9]{1,9})-([0-9]{1,9}) ([\w.+!-]{1,40})", re.ASCII)


class Service(StrEnum):
    """A connection is for one of these."""

    # On every port.
    SESSION = "session"  # Reads and writes.
    MAP = "map"
    COMMAND = "command"
    INTRODUCTION = "introduction"  # A node starts with client addresses, and needs peer addresses.
    # On a node's peer port.
    REPLICATION = "replication"
    NODE = "node"  # A router's question.
    # On a router's peer port, and refused unless it is the controller.
    CONTROLLER = "controller"  # A command that another router passes on.
    HEARTBEATS = "heartbeats"
    CLOCK = "clock"


def mismatch(caller: str, server: str) -> str:
    """Why two releases cannot talk, as the caller is told it. Empty if they can."""
    if not ((calls := _VALUE.fullmatch(caller)) and (serves := _VALUE.fullmatch(server))):
        return f"the {HEADER} header is malformed: it is OLDEST-NEWEST RELEASE"
    this, that = f"this program (shardkv {calls[3]})", f"the server (shardkv {serves[3]})"
    if int(calls[2]) < int(serves[1]):
        return f"{this} is too old for {that}: upgrade it"
    if int(calls[1]) > int(serves[2]):
        return f"{this} is too new for {that}: upgrade the server first"
    return ""
