"""What a comparison asks of a store, beyond its tables."""

from abc import abstractmethod

from shardkv_deploy.bench.data import Row
from shardkv_deploy.bench.store import Store, Table


class Contender(Store):
    """A cluster that was started for a comparison, and may be broken."""

    version: str

    @abstractmethod
    async def leader(self) -> str:
        """The server that leads the most."""

    @abstractmethod
    def kill(self, server: str) -> None: ...

    @abstractmethod
    async def revive(self, server: str) -> None:
        """Start it again, and return once the cluster is whole."""

    async def put_despite(self, server: str, table: Table, rows: list[Row]) -> None:
        """Write as a well-made application would, while `server` may be dead."""
        await table.put_many(rows)
