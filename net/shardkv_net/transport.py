"""Addresses, and gRPC channels and servers whose settings suit each other."""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from shardkv_net.credentials import MEMBER_NAME, PLAIN, Credentials
from shardkv_net.sockets import connect
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import MESSAGE_BYTES_MAX, ROW_BYTES_MAX

# Otherwise gRPC writes a line to the application's stderr whenever a server stops or a
# handshake fails.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Its fork handlers cannot revive asyncio channels, and abort some children in the attempt.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_ADDRESS = re.compile(r"(\[[0-9A-Za-z:.%]+\]|[\w.-]+):([0-9]{1,5})", re.ASCII)
REFUSED = "connection refused"
UNRESOLVED = "the host name does not resolve"
WILDCARD_HOSTS = ("0.0.0.0", "[::]")
_PROBE_SECONDS = 1.0
# Of a gRPC request. A byte of a row can take over five in protobuf, as in a list of small integers.
CALL_BYTES_MAX = 6 * ROW_BYTES_MAX

_SHARED_OPTIONS: list[tuple[str, int]] = [
    ("grpc.max_send_message_length", MESSAGE_BYTES_MAX),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
# A frozen peer is noticed within the time between pings plus the wait for an answer.
_QUICK_PINGS = [
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
]
# A client may be on a slow link, where the answer to a ping waits behind megabytes of a request.
_PATIENT_PINGS = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.settings_timeout", 120_000),
]
_CHANNEL_OPTIONS = [
    *_SHARED_OPTIONS,
    *_QUICK_PINGS,
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 2000),  # Despite its name, the timeout for connecting.
    ("grpc.dns_min_time_between_resolutions_ms", 500),  # Containers return at new addresses.
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel inherits no other's backoff.
]
_SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.max_receive_message_length", CALL_BYTES_MAX),
    # gRPC is to hold little that a port's budget does not see: no more than a small window of a
    # request that has not been asked for, and no request that grows as it is decompressed.
    ("grpc.max_concurrent_streams", 100),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 10),
    ("grpc.compression_enabled_algorithms_bitset", 1),
    ("grpc.enable_channelz", 0),
    ("grpc.so_reuseport", 0),  # Otherwise two servers share a port without a word.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),  # After a pause, a peer's pings arrive all at once.
]


@asynccontextmanager
async def open_channel(address: str, credentials: Credentials) -> AsyncIterator[grpc.aio.Channel]:
    """Each call on it is to be given `credentials.metadata`."""
    task = asyncio.current_task()
    cancellations = task.cancelling() if task else 0
    try:
        async with _new_channel(address, credentials) as channel:
            yield channel
    finally:
        # gRPC swallows a cancellation that comes while a call starts, and a loop that reconnects
        # would then never end.
        if task and task.cancelling() > cancellations:
            raise asyncio.CancelledError


def _new_channel(address: str, credentials: Credentials) -> grpc.aio.Channel:
    target = f"dns:///{address}"  # Or gRPC would take a host named `unix` or `dns` for a scheme.
    if not credentials.authority:
        return grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
    identity = credentials.identity
    tls = grpc.ssl_channel_credentials(credentials.authority, identity, identity)
    options = [*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", MEMBER_NAME)]
    return grpc.aio.secure_channel(target, tls, options)


async def drain_events() -> None:
    """Let gRPC report the ends of cancelled calls, before their event loop is closed.

    It would otherwise raise in whichever loop uses it next. Events arrive in order, so this waits
    for one more: from a channel that never connects, and so is not in the state given.
    """
    async with open_channel("localhost:0", PLAIN) as channel:
        await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)


def new_server(interceptor: grpc.aio.ServerInterceptor, *, members: bool) -> grpc.aio.Server:
    options = [*_SERVER_OPTIONS, *(_QUICK_PINGS if members else _PATIENT_PINGS)]
    return grpc.aio.server(options=options, interceptors=[interceptor])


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


def describe(error: grpc.aio.AioRpcError) -> str:
    """Why a call failed, in a few words."""
    details = error.details() or error.code().name
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "not the client address of a shardkv router or node"
    if reason := refusal_in(error):
        return reason
    if "Connection refused" in details:
        return REFUSED
    if "resolving" in details or "DNS" in details:
        return UNRESOLVED
    return details.rpartition("last error: ")[2]


def refusal_in(error: grpc.aio.AioRpcError) -> str:
    """If one end will not deal with the other, so that trying again is no use: why."""
    details = error.details() or ""
    if error.code() in (
        grpc.StatusCode.UNAUTHENTICATED,
        grpc.StatusCode.PERMISSION_DENIED,
        grpc.StatusCode.FAILED_PRECONDITION,
    ):
        return details
    if "certificate has expired" in details or "not yet valid" in details:
        return "its certificate has expired, or a clock is wrong"
    if "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details:
        return "its certificate is not from the authority given: is this the right ca.pem?"
    if "WRONG_VERSION_NUMBER" in details:
        return "it does not use TLS, but an authority was given (SHARDKV_CA, or --tls)"
    return ""


async def diagnose(error: grpc.aio.AioRpcError, address: str, credentials: Credentials) -> str:
    """As `refusal_in`, and it also knows a TLS server by its hanging up on plain text."""
    hung_up = re.search("closed|reset|Broken pipe|End of TCP", error.details() or "")
    if hung_up and not credentials.authority and await _speaks_tls(address):
        return "it needs TLS: set SHARDKV_CA and SHARDKV_TOKEN, or give a member --tls"
    return refusal_in(error)


async def _speaks_tls(address: str) -> bool:
    """Nothing is sent but the handshake, so it does not matter who answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            connected = await connect(*split_address(address))
            connection, _ = await asyncio.get_running_loop().create_connection(
                asyncio.Protocol, sock=connected, ssl=context, server_hostname=MEMBER_NAME
            )
    except (OSError, UnicodeError):
        return False
    connection.abort()
    return True
