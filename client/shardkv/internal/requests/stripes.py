"""Calls on a counter table. An add goes to one stripe of its key; a get or delete, to all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar, cast

from msgspec.structs import replace

from shardkv.internal.requests.calls import GetCall, Network, Receiver, WriteCall
from shardkv.internal.requests.placing import Resalted, as_of, layout_of
from shardkv_proto.encoding.counters import total_of
from shardkv_proto.encoding.rows import encode_fields, stored_row
from shardkv_proto.encoding.salts import salt_of
from shardkv_proto.errors import Error, OutcomeUnknown
from shardkv_proto.operations import Kind, Outcome, Write
from shardkv_proto.records import Table

T = TypeVar("T")

_STRIPE_SHIFT = 24  # The stripes of a delete differ in the top byte of their ordinals.


def start_writes(
    network: Network,
    table: Table,
    writes: Sequence[Write],
    receiver: Receiver[Outcome],
    resent_as: bytes | None,
    shared: bool,
) -> None:
    deletes = [item for item, write in enumerate(writes) if write.kind == Kind.DELETE]
    others = [item for item, write in enumerate(writes) if write.kind != Kind.DELETE]
    if others:
        some, to = [writes[item] for item in others], _Some(receiver, others)
        _AddCall(network, table, some, to, shared=shared, resent_as=resent_as).start()
    if deletes:
        _Deletes(network, table, writes, receiver, resent_as, shared).start(deletes)


class _Some(Generic[T]):
    def __init__(self, receiver: Receiver[T], items: list[int]) -> None:
        self._receiver, self._items = receiver, items

    def deliver(self, items: Sequence[int], results: Sequence[T | Error]) -> None:
        self._receiver.deliver([self._items[item] for item in items], results)

    def wants(self, item: int) -> bool:
        return self._receiver.wants(self._items[item])


class _AddCall(WriteCall):
    def _place(self, now: Table, item: int) -> bytes:
        """The write's name chooses the stripe, so every retry meets the first attempt there."""
        write = self._writes[item]
        if salt := salt_of(now.salts, write.position):
            name = self._retries.request_id(write) + write.ordinal.to_bytes(4)
            return salt.pick(write.position, name)
        return write.position

    def _settle_all(self, items: Sequence[int], results: Sequence[Outcome | Error]) -> None:
        super()._settle_all(items, list(map(self._shown, items, results)))

    def _shown(self, item: int, result: Outcome | Error) -> Outcome | Error:
        plain, schema = self._writes[item].position, self._table.schema
        if isinstance(result, Outcome) and self._positions[item] != plain:  # It is no total.
            key = dict(zip(schema.names, schema.decode(plain), strict=True))
            return replace(result, value=stored_row(result.version, encode_fields(key)))
        return result


class _AtEveryStripe(ABC, Generic[T]):
    """Gives one result for each counter, from those of all its stripes."""

    def __init__(
        self,
        network: Network,
        table: Table,
        plain: Sequence[bytes],
        receiver: Receiver[T],
        at: int = 0,
    ) -> None:
        self._at = at
        self._network, self._table, self._plain, self._receiver = network, table, plain, receiver
        self._counts: dict[int, int] = {}
        self._results: dict[int, list[T | Error]] = {}

    def start(self, items: Sequence[int]) -> None:
        try:
            layout_of(map := self._network.feed.map, self._table, self._at)
            now = as_of(map, self._table, self._at)
        except Error as error:
            self._receiver.deliver(items, [error] * len(items))
            return
        stripes = []
        for item in items:
            salt = salt_of(now.salts, plain := self._plain[item])
            positions = salt.spread(plain) if salt else [plain]
            self._counts[item], self._results[item] = len(positions), []
            stripes += [(item, number, position) for number, position in enumerate(positions)]
        self._send(now, stripes, _Some(self, [item for item, _, _ in stripes]))

    def deliver(self, items: Sequence[int], results: Sequence[T | Error]) -> None:
        for item, result in zip(items, results, strict=True):
            self._collect(item, result)

    def _collect(self, item: int, result: T | Error) -> None:
        results = self._results[item]
        results.append(result)
        if len(results) < self._counts[item]:
            return
        errors = [each for each in results if isinstance(each, Error)]
        if errors and all(isinstance(error, Resalted) for error in errors):
            self.start([item])
        else:
            self._receiver.deliver([item], [self._combine(item, results, errors)])

    def wants(self, item: int) -> bool:
        return self._receiver.wants(item)

    @abstractmethod
    def _send(self, now: Table, stripes: list[tuple[int, int, bytes]], to: Receiver[T]) -> None:
        """Each stripe is given by its counter's item, its own number and its position."""

    @abstractmethod
    def _combine(self, item: int, results: list[T | Error], errors: list[Error]) -> T | Error: ...


class Totals(_AtEveryStripe[bytes]):
    def __init__(
        self,
        network: Network,
        table: Table,
        plain: Sequence[bytes],
        receiver: Receiver[bytes],
        stale: bool,
        at: int,
    ) -> None:
        super().__init__(network, table, plain, receiver, at)
        self._stale = stale

    def _send(self, now: Table, stripes: list[tuple[int, int, bytes]], to: Receiver[bytes]) -> None:
        positions = [position for _, _, position in stripes]
        GetCall(self._network, now, positions, to, stale=self._stale, at=self._at).start()

    def _combine(
        self, item: int, results: list[bytes | Error], errors: list[Error]
    ) -> bytes | Error:
        try:
            return errors[0] if errors else total_of(self._table.schema, cast(list[bytes], results))
        except Error as error:
            return error


class _Deletes(_AtEveryStripe[Outcome]):
    def __init__(
        self,
        network: Network,
        table: Table,
        writes: Sequence[Write],
        receiver: Receiver[Outcome],
        resent_as: bytes | None,
        shared: bool,
    ) -> None:
        super().__init__(network, table, [write.position for write in writes], receiver)
        self._writes, self._resent_as, self._shared = writes, resent_as, shared
        self._calls: dict[int, WriteCall] = {}

    def _send(
        self, now: Table, stripes: list[tuple[int, int, bytes]], to: Receiver[Outcome]
    ) -> None:
        writes = [
            replace(write, ordinal=write.ordinal | number << _STRIPE_SHIFT, position=position)
            for item, number, position in stripes
            for write in [self._writes[item]]
        ]
        call = WriteCall(
            self._network,
            now,
            writes,
            to,
            shared=self._shared,
            resent_as=self._resent_as,
            stored=True,
        )
        self._calls |= {item: call for item, _, _ in stripes}
        call.start()

    def _combine(
        self, item: int, results: list[Outcome | Error], errors: list[Error]
    ) -> Outcome | Error:
        is_partial = len(errors) < len(results)
        if errors and (is_partial or any(isinstance(error, OutcomeUnknown) for error in errors)):
            return self._calls[item].doubt(self._writes[item], str(errors[0]))
        return results[0]
