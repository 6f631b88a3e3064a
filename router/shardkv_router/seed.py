"""The admin token that a secured cluster starts with, or is recovered with."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from shardkv_net.credentials import SEED_FILE, read_secret
from shardkv_net.feed import MapFeed
from shardkv_proto.access import id_of
from shardkv_proto.admin import CreateToken
from shardkv_proto.cluster.audit import Caller
from shardkv_proto.errors import Error, InvalidRequest, OutcomeUnknown, Unavailable

log = logging.getLogger(__name__)

_RETRY_PAUSE_S = 0.1


def read_seed(folder: Path) -> CreateToken:
    path = folder / SEED_FILE
    match = re.fullmatch(rb"([0-9a-f]{64}) ([\w-]+)\s*", read_secret(path))
    if not match:
        raise InvalidRequest(f"{path} is not a token's hash and name")
    return CreateToken(match[2].decode(), "admin", match[1].decode(), seed=True)


async def record_seed(
    seed: CreateToken,
    feed: MapFeed,
    address: str,
    submit: Callable[[CreateToken, Caller], Awaitable[object]],
) -> None:
    """Have the controller record the token, unless the cluster has ever known it."""
    while id_of(seed.digest) not in feed.map.tokens:
        try:
            await submit(seed, Caller(address=address, id="seed"))
        except (Unavailable, OutcomeUnknown):
            pass
        except Error as error:
            log.warning("the token in %s was not recorded: %s", SEED_FILE, error)
            return
        await asyncio.sleep(_RETRY_PAUSE_S)
