"""What passes between a router and the process that serves its DynamoDB port.

The child gets its `Options` as its argument. For each line on its standard input it writes its
`Counts` as a line of JSON, and it exits when that input ends.
"""

from msgspec import Struct, field

from shardkv_gateway.meters import Durations


class Options(Struct, frozen=True):
    listener: int  # The descriptor of the bound socket.
    router: str  # Its client address.
    tls: str | None  # Its folder.
    addresses: list[str]  # Their hosts are the names that the port answers to.
    log_level: str


class Counts(Struct):
    calls: dict[str, dict[str, int]] = field(default_factory=dict)  # By operation and outcome.
    durations: dict[str, Durations] = field(default_factory=dict)
    connections: int = 0

    def add(self, operation: str, outcome: str, seconds: float) -> None:
        if (outcomes := self.calls.get(operation)) is None:
            outcomes = self.calls[operation] = {}
            self.durations[operation] = Durations()
        outcomes[outcome] = outcomes.get(outcome, 0) + 1
        self.durations[operation].add(seconds)
