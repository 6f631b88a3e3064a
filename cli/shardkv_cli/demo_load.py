"""The traffic of `demo --load`: an even background, a hot row and a rising key."""

from __future__ import annotations

import random
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, NoReturn

from shardkv_proto.errors import OutcomeUnknown, PartialWrite, Unavailable

if TYPE_CHECKING:
    from shardkv import Database

HOT_PLANE = "N14228"
ROUND_S = 0.05


def keep_busy(db: Database) -> NoReturn:
    """The positions expire, so it may run for any length of time."""
    planes = db.table("planes")
    radar = db.create_table("radar", range="at:timestamp,tailnum:str", ttl=600, exist_ok=True)
    fleet = [row["tailnum"] for row in planes.scan(fields=["tailnum"])] or [HOT_PLANE]
    while True:
        began, now = time.monotonic(), datetime.now(UTC)
        sightings = [
            {
                "at": now + timedelta(milliseconds=n),
                "tailnum": plane,
                "feet": random.randrange(9000),
            }
            for n, plane in enumerate(random.choices(fleet, k=15))
        ]
        with suppress(Unavailable, OutcomeUnknown, PartialWrite):  # Nodes are there to be killed.
            planes.get_many(random.choices(fleet, k=30))
            planes.get_many([HOT_PLANE] * 20)
            radar.put_many(sightings)
        time.sleep(max(0, began + ROUND_S - time.monotonic()))
