"""A server's end of TLS, a record at a time. The loop's own keeps half a megabyte a connection."""

import asyncio
import ssl
from contextlib import suppress

_RECORD_BYTES = 16 << 10


class ServerTls:
    def __init__(self, context: ssl.SSLContext, transport: asyncio.Transport) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._transport = transport

    def decrypt(self, data: bytes) -> tuple[bytes, str]:
        """What has come whole, and why the connection must now be closed, if it must."""
        pieces, trouble = [], ""
        try:
            for start in range(0, len(data), _RECORD_BYTES):
                self._incoming.write(data[start : start + _RECORD_BYTES])
                with suppress(ssl.SSLWantReadError):  # Reading also carries out the handshake.
                    while piece := self._tls.read(_RECORD_BYTES):
                        pieces.append(piece)
                    trouble = "the other end hung up"
                    break
        except ssl.SSLError as error:
            trouble = f"TLS failed: {error.reason}"
        self._flush()
        return b"".join(pieces), trouble

    def write(self, data: bytes | bytearray | memoryview) -> None:
        with suppress(ssl.SSLError):  # The next read ends the connection.
            self._tls.write(data)
        self._flush()

    def close(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if (records := self._outgoing.read()) and not self._transport.is_closing():
            self._transport.write(records)
