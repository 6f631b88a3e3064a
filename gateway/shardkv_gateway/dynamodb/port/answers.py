"""An answer, with the headers that DynamoDB gives one."""

import time
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import cast
from zlib import crc32

from aiohttp import web

from shardkv_gateway.budget import ALLOWANCE_BYTES
from shardkv_gateway.dynamodb.port.connections import PIECE_BYTES, Caller


@lru_cache(maxsize=16)
def _head(status: int, keep_alive: bool, second: int) -> bytes:
    """With places for a request id, a checksum and a length."""
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"Date: {formatdate(second, usegmt=True)}\r\n"
        f"Connection: {'keep-alive' if keep_alive else 'close'}\r\n"
        "Content-Type: application/x-amz-json-1.0\r\n"
        "x-amzn-RequestId: %b\r\nx-amz-crc32: %d\r\nContent-Length: %d\r\n\r\n"
    ).encode()


class Answer(web.StreamResponse):
    """It writes its own head, since all are alike. aiohttp's way costs a quarter more a call."""

    def __init__(self, status: int, request_id: bytes, body: bytes) -> None:
        super().__init__(status=status)
        self._request_id, self._content = request_id, body
        self._stays_open = False

    @property
    def keep_alive(self) -> bool:
        return self._stays_open

    async def prepare(self, request: web.BaseRequest) -> None:
        """Sends all of it."""
        caller, writer, body = cast(Caller, request.protocol), request.writer, self._content
        self._stays_open = caller.discard(request) and request.keep_alive
        head = _head(self.status, self._stays_open, int(time.time()))
        head %= self._request_id, crc32(body), len(body)
        if len(body) <= ALLOWANCE_BYTES:
            await writer.write(head if request.method == "HEAD" else head + body)
            if caller.writing_paused:
                await writer.drain()
            return
        with caller.awaited(len(body)):  # In pieces, so that a caller that stalls shows.
            await writer.write(head)
            for start in range(0, len(body), PIECE_BYTES):
                await writer.write(body[start : start + PIECE_BYTES])
                await writer.drain()
                caller.account.moved_bytes += PIECE_BYTES

    async def write_eof(self, data: bytes = b"") -> None:
        self._content = b""  # aiohttp keeps a connection's last answer until its next.
