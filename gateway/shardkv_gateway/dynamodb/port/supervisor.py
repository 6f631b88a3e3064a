"""A router's side of its DynamoDB port: the socket, and the process that serves it."""

import asyncio
import logging
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import msgspec

from shardkv_gateway.dynamodb.port.child import Counts, Options
from shardkv_gateway.listener import bind
from shardkv_gateway.ports import Ports, ServingOptions
from shardkv_net.addresses import advertised, split_address
from shardkv_net.credentials import read_aws_key

log = logging.getLogger(__name__)

_PROGRAM = "shardkv_gateway.dynamodb.port"
_RESTART_PAUSE_S = 0.5
_COUNTS_WITHIN_S = 2.0
_COUNTS_BYTES_MAX = 1 << 20
_STOP_WITHIN_S = 2.0
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


class DynamoDbPort:
    """Bound at once. A port that nobody calls costs no process."""

    def __init__(self, options: ServingOptions, ports: Ports) -> None:
        assert options.dynamodb
        if options.tls:
            read_aws_key(options.tls)  # Better refused now than at the first call.
        self.restarts = 0
        self._listener = bind(options.dynamodb)
        bound = f"{split_address(options.dynamodb)[0]}:{self._listener.getsockname()[1]}"
        address = advertised(bound, options.dynamodb_advertise)
        self.url = f"{'https' if options.tls else 'http'}://{address}"
        host, port = split_address(ports.clients.address)
        self._options = Options(
            self._listener.fileno(),
            f"{_LOOPBACK_OF.get(host, host)}:{port}",
            str(options.tls) if options.tls else None,
            [ports.address, bound, address],
            logging.getLevelName(logging.getLogger().level),
        )
        self._child: Process | None = None
        self._counts = Counts()
        self._counted = asyncio.Event()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        log.info("DynamoDB API at %s", self.url)
        supervising = asyncio.create_task(self._supervise())
        try:
            yield
        finally:
            supervising.cancel()
            await asyncio.wait([supervising])
            self._listener.close()
            await self._stop_child()

    async def counts(self) -> Counts:
        """Since the child started. If it is too busy to say, they are the last that it gave."""
        if self._child and self._child.stdin:
            self._counted.clear()
            with suppress(TimeoutError, RuntimeError):  # The second if it has just ended.
                self._child.stdin.write(b"\n")
                async with asyncio.timeout(_COUNTS_WITHIN_S):
                    await self._counted.wait()
        return self._counts

    async def _supervise(self) -> NoReturn:
        while True:
            await self._until_called()
            try:
                reason = f"ended with status {await self._run_child()}"
            except OSError as error:
                reason = f"cannot be started: {error}"
            log.error("the process that serves the DynamoDB API %s", reason)
            self.restarts += 1
            await asyncio.sleep(_RESTART_PAUSE_S)

    async def _until_called(self) -> None:
        loop, called = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._options.listener, called.set)
        try:
            await called.wait()
        finally:
            loop.remove_reader(self._options.listener)

    async def _run_child(self) -> int:
        child = self._child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", _PROGRAM, msgspec.json.encode(self._options)),
            # Importing aiohttp would load the system's authorities, which a member never trusts.
            env=os.environ | {"SSL_CERT_FILE": os.devnull},
            stdin=PIPE,
            stdout=PIPE,
            pass_fds=[self._options.listener],
            limit=_COUNTS_BYTES_MAX,
        )
        assert child.stdout
        async for line in child.stdout:
            if line.endswith(b"\n"):  # Or it ended as it wrote.
                self._counts = msgspec.json.decode(line, type=Counts)
                self._counted.set()
        status = await child.wait()
        self._child, self._counts = None, Counts()
        self._counted.set()
        return status

    async def _stop_child(self) -> None:
        if child := self._child:
            with suppress(ProcessLookupError):
                child.terminate()
                try:
                    async with asyncio.timeout(_STOP_WITHIN_S):
                        await child.wait()
                except TimeoutError:
                    child.kill()
                    await child.wait()
