"""The health check of a router or node: is it in touch with the metadata store?

An open port would prove little, since gRPC's own threads accept connections for a process that is
stuck. So this asks the standard health service. It runs every few seconds in every container, and
writes the few HTTP/2 frames itself because importing grpc costs ten times as much.
"""

import os
import socket
import sys

TIMEOUT_SECONDS = 4

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, SETTINGS = 0, 1, 4
END_STREAM, END_HEADERS = 1, 4
CALL = {
    b":method": b"POST",
    b":scheme": b"http",
    b":authority": b"localhost",
    b":path": b"/grpc.health.v1.Health/Check",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}
QUESTION = b"\x0a\x08metadata"  # In protobuf: service = "metadata".
SERVING = b"\x08\x01"


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def sized(short: bytes) -> bytes:
    return bytes([len(short)]) + short


def connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
    if not (folder := os.environ.get("SHARDKV_TLS")):
        return connection
    import ssl

    context = ssl.create_default_context(cafile=f"{folder}/ca.pem")
    context.set_alpn_protocols(["h2"])
    return context.wrap_socket(connection, server_hostname="localhost")


def call(port: int, message: bytes) -> bytes:
    """The reply's protobuf message, which is empty if the call failed."""
    headers = b"".join(b"\0" + sized(name) + sized(value) for name, value in CALL.items())
    with connect(port) as connection:
        connection.sendall(
            PREFACE
            + frame(SETTINGS, 0, 0, b"")
            + frame(HEADERS, END_HEADERS, 1, headers)
            + frame(DATA, END_STREAM, 1, len(message).to_bytes(5) + message)
        )
        replies = connection.makefile("rb")
        while len(head := replies.read(9)) == 9:
            payload, kind, flags = replies.read(int.from_bytes(head[:3])), head[3], head[4]
            if kind == DATA:
                return payload[5:]
            if kind == HEADERS and flags & END_STREAM:
                break
    return b""


def main(port: str = "7400") -> None:
    try:
        answer = call(int(port), QUESTION)
    except OSError as error:
        sys.exit(f"no answer on port {port}: {error}")
    if answer != SERVING:
        sys.exit("not in touch with the metadata store")


if __name__ == "__main__":
    main(*sys.argv[1:])
