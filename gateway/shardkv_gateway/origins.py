"""Keeping other sites' pages away from an HTTP port.

A browser will send any site's requests to loopback, where a cluster may ask for no token. So a port
refuses other origins, and names that are not its own, which a site could point at it.
"""

import ipaddress
import logging
from collections.abc import Iterable
from functools import lru_cache

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shardkv_net.addresses import split_address
from shardkv_net.credentials import MEMBER_NAME

FOREIGN = "requests from other origins are refused"


class Origins:
    def __init__(self, addresses: Iterable[str]) -> None:
        """Their hosts are the port's own names."""
        self._names = {"localhost", MEMBER_NAME, *(split_address(a)[0].lower() for a in addresses)}
        self._is_ours = lru_cache(maxsize=16)(self._judge)

    def names_us(self, request: web.BaseRequest) -> bool:
        return self._is_ours(request.headers.get("Host", ""))

    def _judge(self, host: str) -> bool:
        """An address in figures always does: no other site can be served under it."""
        name = host if host.endswith("]") or ":" not in host else host.rpartition(":")[0]
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return name.lower() in self._names
        return True


def is_foreign(request: web.BaseRequest) -> bool:
    headers = request.headers
    origin = headers.get("Origin")
    if origin is not None and origin != f"{request.scheme}://{headers.get('Host', '').lower()}":
        return True
    return headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")


def is_our_fault(record: logging.LogRecord) -> bool:
    """A caller's own mistakes are not logged: the parser's error quotes headers, tokens and all."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)
