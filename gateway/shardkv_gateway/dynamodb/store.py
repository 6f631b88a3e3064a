"""The cluster, as operations use it."""

from shardkv.aio import Database
from shardkv.internal.connection import Connection
from shardkv_gateway.dynamodb.errors import not_found
from shardkv_proto.records import Table

ARN_PREFIX = "arn:aws:dynamodb:us-east-1:000000000000:table/"  # Whatever the caller's region.


def name_in(name_or_arn: str) -> str:
    return name_or_arn.rpartition("/")[2]


class Store:
    def __init__(self, db: Database) -> None:
        self.db = db

    @property
    def connection(self) -> Connection:
        return self.db._driver.connection()

    async def record(self, name_or_arn: str) -> Table:
        """As it is now, for a call that describes or changes a table."""
        name, connection = name_in(name_or_arn), self.connection
        await connection.catch_up()
        record = connection.feed.map.tables.get(name)
        if record is None:
            raise not_found(f"Table: {name} not found")
        return record
