"""The node's committed state: the data file, under the writes that are not yet applied to it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import lt
from typing import NamedTuple, Protocol, TypeAlias, cast

from shardkv_server.core.storage import sections
from shardkv_server.core.storage.memtable import Memtable
from shardkv_server.core.storage.tallies import Tallies, Tally, checksum_of

CHECKPOINT_BYTES = 8 << 20  # A checkpoint is due at this size.
BACKLOG_BYTES_MAX = 24 << 20  # Past this, the node takes no more until the disk catches up.
BULK_BYTES_MAX = 16 << 20  # Work that can wait stops here, and leaves the rest to writers.
# However small an item, it may dirty two pages, which LMDB holds in memory until the commit. So at
# this many a checkpoint is due, and the node takes no more until it has begun.
CHECKPOINT_ITEMS = 6_500
LIGHT_ITEMS = 500  # In its place, while checkpoints are to be short.
ITEM_OVERHEAD_BYTES = 150  # What Python spends on holding one.
_PAGE_SHARE_BYTES = 2_000  # A larger value has pages of its own, which deleting it does not write.

RUN_ITEMS_MIN = 16  # Fewer keys may each have a page of the file to themselves.

PAGE_ITEMS = 1_000
PAGE_BYTES = 512 << 10

Item: TypeAlias = tuple[bytes, bytes]
Mutation: TypeAlias = tuple[bytes, bytes | None]  # None deletes the key.


class Damaged(Exception):
    """The data file does not hold what was written to it."""

    def __init__(self, key: bytes, problem: str = "a stored record fails its checksum") -> None:
        super().__init__(problem)  # Keys stay out of logs.
        self.key = key

    @property
    def is_structural(self) -> bool:
        """The tree is at fault, as the cause says, and so the key is only where it was noticed."""
        return self.__cause__ is not None


class Span(NamedTuple):
    """The keys [start, end), read from one end up to a number of items or bytes."""

    start: bytes
    end: bytes
    reverse: bool = False
    items_max: int = PAGE_ITEMS
    bytes_max: int = PAGE_BYTES
    checked: bool = True  # Otherwise a damaged value is returned as it is.
    thorough: bool = False  # Also test that each record can be found by its key.


class Page(NamedTuple):
    items: list[Item]
    rest: bytes  # Still unread: [rest, end), or [start, rest) in reverse.


class Disk(Protocol):
    """The data file as of the last checkpoint. Raises `Damaged`."""

    def get(self, key: bytes) -> bytes | None: ...

    def page(self, span: Span) -> Page: ...

    def keys(self, span: Span) -> list[bytes]:
        """Up to `items_max`, and unchecked."""

    def measure(self, key: bytes) -> tuple[int, int] | None:
        """The size of a value, and the checksum that it was stored with."""


def fill_page(span: Span, items: Iterable[Item]) -> Page:
    """Take from all the items of a span, in its order, as many as fit."""
    taken: list[Item] = []
    room = span.bytes_max
    for item in items:
        taken.append(item)
        room -= len(item[1])
        if room <= 0 or len(taken) == span.items_max:
            return Page(taken, _past(span, item[0]))
    return Page(taken, span.start if span.reverse else span.end)


def _past(span: Span, key: bytes) -> bytes:
    return key if span.reverse else key + b"\0"


def _up_to(span: Span, rest: bytes) -> Span:
    return span._replace(start=rest) if span.reverse else span._replace(end=rest)


class Store:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._fresh = Memtable()
        self._applying = Memtable()
        self._urgent = False
        self.applied_bytes = 0  # By the last checkpoint.
        self._light_checkpoints = 0  # That are still to come.
        self.tallies = Tallies(self.items(*sections.under(sections.TALLIES)))
        if not self.tallies.is_unbroken:
            raise Damaged(sections.TALLIES, "some of its running sums are missing")

    def get(self, key: bytes) -> bytes | None:
        if key in self._fresh.values:
            return self._fresh.values[key]
        if key in self._applying.values:
            return self._applying.values[key]
        return self._disk.get(key)

    def put(self, key: bytes, value: bytes | None, is_new: bool = False) -> None:
        """Write a value, or delete with None. `is_new` says that `get` has just found nothing."""
        fresh = self._fresh
        recent = fresh.values if key in fresh.values else self._applying.values
        if key in recent:
            old = None if (was := recent[key]) is None else (len(was), checksum_of(key + was))
        else:
            old = None if is_new else self._disk.measure(key)
        self.tallies.replace(key, old, value)
        fresh.values[key] = value
        fresh.size_bytes += ITEM_OVERHEAD_BYTES + len(key) + len(value or b"")

    def put_many(self, mutations: Sequence[Mutation]) -> None:
        """As `put` for each. Keys that come in order, with few others between, go as one run."""
        if (held := self.held_in_run(mutations)) is None:
            for key, value in mutations:
                self.put(key, value)
            return
        if held:
            for key, value in mutations:
                if key in held:
                    self.put(key, value)
            mutations = [each for each in mutations if each[0] not in held]
        if mutations:
            self.put_run(cast("Sequence[Item]", mutations))

    def held_in_run(self, mutations: Sequence[Mutation]) -> set[bytes] | None:
        """The keys that may not be new, by one search of the file. None unless it is a run."""
        if len(mutations) < RUN_ITEMS_MIN:
            return None
        keys = [key for key, value in mutations if value is not None]
        if len(keys) < len(mutations) or not all(map(lt, keys, keys[1:])):
            return None
        between = self._disk.keys(Span(keys[0], keys[-1] + b"\0", items_max=len(keys)))
        if len(between) == len(keys):
            return None
        held = set(between)
        for memtable in self._fresh, self._applying:
            held |= memtable.values.keys() & keys
        return held

    def put_run(self, items: Sequence[Item]) -> Tally:
        """Write keys that are new, in order, and close together. Returns their tally."""
        fresh, tally = self._fresh, self.tallies.add_run(items)
        fresh.values.update(items)
        fresh.in_runs += len(items)
        fresh.size_bytes += tally.size_bytes + len(items) * (ITEM_OVERHEAD_BYTES + len(items[0][0]))
        return tally

    def delete_run(self, keys: list[bytes]) -> Tally:
        """Delete keys that lie close together, and may be absent. Returns what they held."""
        fresh, count, size_bytes, checksum = self._fresh, 0, 0, 0
        for key in keys:
            recent = fresh.values if key in fresh.values else self._applying.values
            if key not in recent:
                old = self._disk.measure(key)
            else:
                old = None if (was := recent[key]) is None else (len(was), checksum_of(key + was))
            if old:
                self.tallies.replace(key, old, None)
                fresh.in_runs += key not in fresh.values
                fresh.values[key] = None
                # LMDB holds the page that it was on until the commit.
                fresh.size_bytes += ITEM_OVERHEAD_BYTES + len(key) + min(old[0], _PAGE_SHARE_BYTES)
                count, size_bytes, checksum = count + 1, size_bytes + old[0], checksum + old[1]
        return Tally() + Tally(count, size_bytes, checksum)

    def page(self, span: Span) -> Page:
        """The next items of a span. Among recent deletions there may be none before `rest`."""
        page = self._disk.page(span)
        span = _up_to(span, page.rest)
        recent = {*self._fresh.first_keys(*span[:4]), *self._applying.first_keys(*span[:4])}
        if not recent:
            return page
        on_disk = dict(page.items)
        keys = sorted(recent.union(on_disk), reverse=span.reverse)
        if len(keys) >= span.items_max:  # The memtables may hold more beyond these.
            del keys[span.items_max :]
            span = _up_to(span, _past(span, keys[-1]))
        items = ((key, self.get(key) if key in recent else on_disk[key]) for key in keys)
        return fill_page(span, ((key, value) for key, value in items if value is not None))

    def keys(self, span: Span) -> tuple[list[bytes], bytes]:
        """As `page`, for a walk that wants few of the values. `get` finds some keys deleted."""
        keys = self._disk.keys(span)
        if len(keys) == span.items_max:
            span = _up_to(span, _past(span, keys[-1]))
        if recent := {*self._fresh.first_keys(*span[:4]), *self._applying.first_keys(*span[:4])}:
            keys = sorted([*keys, *recent.difference(keys)], reverse=span.reverse)
        if len(keys) < span.items_max:
            return keys, span.start if span.reverse else span.end
        del keys[span.items_max :]
        return keys, _past(span, keys[-1])

    def items(self, start: bytes, end: bytes) -> Iterator[Item]:
        while start < end:
            items, start = self.page(Span(start, end))
            yield from items

    def after_checkpoint(self, callback: Callable[[], None]) -> None:
        """Call back as soon as everything written so far is on disk."""
        self._fresh.callbacks.append(callback)
        self.hurry()

    def hurry(self) -> None:
        self._urgent = True

    def keep_light(self) -> None:
        """Make the next checkpoints at once, and keep them short by holding a load back."""
        self._light_checkpoints = 2
        self.hurry()

    @property
    def is_clean(self) -> bool:
        return not (self._fresh.values or self._urgent)

    @property
    def checkpoint_is_due(self) -> bool:
        return self._urgent or self._fresh.size_bytes >= CHECKPOINT_BYTES or self._is_crowded

    @property
    def is_backlogged(self) -> bool:
        size_bytes = self._fresh.size_bytes + self._applying.size_bytes
        return size_bytes > BACKLOG_BYTES_MAX or self._is_crowded

    @property
    def checkpoint_bytes(self) -> int:
        """How large they are at present: the most of the last, this and the next."""
        return max(self.applied_bytes, self._applying.size_bytes, self._fresh.size_bytes)

    @property
    def has_room_for_bulk(self) -> bool:
        size_bytes = self._fresh.size_bytes + self._applying.size_bytes
        return size_bytes < BULK_BYTES_MAX and not self._is_crowded

    @property
    def _is_crowded(self) -> bool:
        items_max = LIGHT_ITEMS if self._light_checkpoints else CHECKPOINT_ITEMS
        return len(self._fresh.values) - self._fresh.in_runs >= items_max

    def begin_checkpoint(self) -> list[Mutation]:
        """The changes to write in one transaction, before `finish_checkpoint`."""
        self._light_checkpoints = max(self._light_checkpoints - 1, 0)
        self._fresh.values.update(self.tallies.changes())
        self._applying, self._fresh, self._urgent = self._fresh, Memtable(), False
        keys = self._applying.sorted_keys()
        return list(zip(keys, map(self._applying.values.__getitem__, keys), strict=True))

    def finish_checkpoint(self) -> None:
        applied, self._applying = self._applying, Memtable()
        self.applied_bytes = applied.size_bytes
        for callback in applied.callbacks:
            callback()
