"""What is asked of a cluster once it has been measured."""

from shardkv import aio
from shardkv_deploy.bench.data import number_of, row_of
from shardkv_deploy.bench.workloads import WrongAnswer


async def check_rows(table: aio.Table, rows: int) -> None:
    """It holds each of these rows once, and no other."""
    seen = bytearray(rows)
    async for row in table.scan():
        number = number_of(row["key"])
        if number >= rows or seen[number] or row != row_of(number):
            raise WrongAnswer(f"a scan, at {row['key']}")
        seen[number] = True
    if not all(seen):
        raise WrongAnswer("a scan of all rows")


async def check_copies(db: aio.Database) -> None:
    if not (await db.verify()).ok:
        raise WrongAnswer("a comparison of the copies")
