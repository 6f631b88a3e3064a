"""The traffic of `demo --load`: an even background, a hot row and a rising key."""

from __future__ import annotations

import random
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, NoReturn

from shardkv_proto.errors import OutcomeUnknown, PartialWrite, Unavailable

if TYPE_CHECKING:
    from shardkv import Database, Table

HOT_PLANE = "N14237"  # Its hash is far from the ends, where the heat map shows it best.
RADAR_KEY = "at:timestamp,tailnum:str"
ROUND_S = 0.05


def radar_table(db: Database) -> Table:
    """Whoever followed the advice of `hot` has given it a new key, of the same columns."""
    columns = set(RADAR_KEY.split(","))
    for table in db.tables():
        if table.name == "radar" and set(map(str, table.schema.columns)) == columns:
            return table
    return db.create_table("radar", range=RADAR_KEY, ttl=600, exist_ok=True)


def keep_busy(db: Database) -> NoReturn:
    """The positions expire, so it may run for any length of time."""
    planes = db.table("planes")
    radar = radar_table(db)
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
