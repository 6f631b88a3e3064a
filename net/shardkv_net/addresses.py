"""Addresses, which are written HOST:PORT."""

import re
import socket

from shardkv_proto.errors import InvalidRequest

WILDCARD_HOSTS = ("0.0.0.0", "[::]")

_ADDRESS = re.compile(r"(\[[0-9A-Za-z:.%]+\]|[\w.-]+):([0-9]{1,5})", re.ASCII)


def split_address(address: str) -> tuple[str, int]:
    """The host, with its brackets if it is an IPv6 address, and the port."""
    match = _ADDRESS.fullmatch(address)
    if not match or int(match[2]) > 65535:
        raise InvalidRequest(f"{address!r} is not an address: write HOST:PORT, as 127.0.0.1:7400")
    return match[1], int(match[2])


def parse_addresses(text: str) -> list[str]:
    addresses = [address.strip() for address in text.split(",")]
    for address in addresses:
        split_address(address)
    return addresses


def advertised(bound: str, advertise: str | None) -> str:
    """The address at which others should look for a server."""
    host, port = split_address(bound)
    if advertise:
        has_port = ":" in advertise.rpartition("]")[2]
        host, port = split_address(advertise if has_port else f"{advertise}:{port}")
    return f"{socket.gethostname() if host in WILDCARD_HOSTS else host}:{port}"
