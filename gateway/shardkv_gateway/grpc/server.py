"""The gRPC server behind a client port.

gRPC cannot be handed an open connection, so it listens on loopback and its bytes are passed on
unread. It does its own TLS behind the same gate, so that address lets in nobody whom the port does
not.
"""

import socket
from functools import lru_cache, partial

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardkv.internal.connection import Connection
from shardkv_gateway.budget import Account, Budget
from shardkv_gateway.confinement import CACHED_MAX, Confinements
from shardkv_gateway.grpc.calls import Interceptor
from shardkv_gateway.grpc.kv import kv_methods
from shardkv_gateway.grpc.tunnel import Tunnel
from shardkv_gateway.recorder import Recorder
from shardkv_gateway.tokens import Gate
from shardkv_net.credentials import Credentials
from shardkv_net.sockets import connect, hand_over
from shardkv_proto.limits import MESSAGE_BYTES_MAX, ROW_BYTES_MAX

# Of a request. A byte of a row can take over five in protobuf, as in a list of small integers.
CALL_BYTES_MAX = 6 * ROW_BYTES_MAX

_HOST = "127.0.0.1"
_KV = "shardkv.v1.Kv"
# The names that health checks may ask for. Probes that were set up for 0.1.0 may use the last.
_READINESS = ("", _KV, "shardkv.v1.Cluster")

_OPTIONS = [
    ("grpc.max_send_message_length", MESSAGE_BYTES_MAX),
    ("grpc.max_receive_message_length", CALL_BYTES_MAX),
    # gRPC is to hold little that a port's budget does not see: no more than a small window of a
    # request that has not been asked for, and no request that grows as it is decompressed.
    ("grpc.max_concurrent_streams", 100),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 10),
    ("grpc.compression_enabled_algorithms_bitset", 1),
    ("grpc.enable_channelz", 0),
    ("grpc.so_reuseport", 0),  # Otherwise two servers share a port without a word.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),  # After a pause, a caller's pings arrive all at once.
    # A caller may be on a slow link, where the answer to a ping waits behind megabytes.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.settings_timeout", 120_000),
]


class GrpcServer:
    """Serves health and reflection. `serve_kv` adds the rest."""

    def __init__(self, credentials: Credentials, gate: Gate, budget: Budget, host: str) -> None:
        self._interceptor = Interceptor(gate, budget)
        self.server = grpc.aio.server(options=_OPTIONS, interceptors=[self._interceptor])
        if identity := credentials.identity:
            pairs = [(identity, certificate) for certificate in credentials.serving_grpc(host)]
            tls = grpc.ssl_server_credentials(pairs)
            self._port = self.server.add_secure_port(f"{_HOST}:0", tls)
        else:
            self._port = self.server.add_insecure_port(f"{_HOST}:0")
        self.health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self.server)
        names = (_KV, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.server)

    def serve_kv(
        self, connection: Connection, confinements: Confinements, recorder: Recorder
    ) -> None:
        methods_on = lru_cache(CACHED_MAX)(partial(kv_methods, recorder=recorder))
        self._interceptor.methods.update(kv_methods(connection, recorder))
        self._interceptor.confined = lambda token: methods_on(confinements.of(token).connection)

    async def report(self, is_ready: bool, has_metadata: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for name, well in (
            dict.fromkeys(_READINESS, is_ready) | {"metadata": has_metadata}
        ).items():
            await self.health.set(name, answers.SERVING if well else answers.NOT_SERVING)

    async def take(self, connection: socket.socket, account: Account) -> None:
        """Carry a caller's connection until either end hangs up. Raises `OSError`."""
        with await connect(_HOST, self._port) as inner, hand_over(connection) as outer:
            source = inner.getsockname()[1]
            self._interceptor.tunnels[source] = tunnel = Tunnel(account)
            try:
                await tunnel.run(outer, inner)
            finally:
                del self._interceptor.tunnels[source]
