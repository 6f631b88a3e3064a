"""Rows in arrival order, kept a column at a time in a temporary file.

Memory holds one chunk, or a bounded pick of the rows. Whatever must be exact, such as whether a key
is unique, is counted over the file.
"""

import pickle
import reprlib
import tempfile
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from heapq import nsmallest
from itertools import chain
from random import Random
from typing import IO, Any, NamedTuple

from shardkv_proto.encoding.decimals import normal_decimal
from shardkv_proto.encoding.elements import NotAList, is_path
from shardkv_proto.encoding.indexes import ROW_ELEMENTS_MAX, IndexColumn
from shardkv_proto.encoding.rows import HEADER, encode_fields
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import KEY_BYTES_MAX

COLUMNS_MAX = 1_000
PICKED_ROWS_MAX = 20_000
EXAMPLES_MAX = 2_000
_CHUNK_CELLS = 100_000
_CHUNK_BYTES = 4 << 20
_BUCKET_ROWS = 250_000  # Told apart in memory at once.
_SIZE = ""  # The name under which rows' sizes are kept. No column has it.


class Repeats(NamedTuple):
    rows: int  # Those whose key an earlier row has.
    examples: list[tuple[int, int]]  # The numbers of the first such rows, each with that earlier.


class _Chunk(NamedTuple):
    first: int
    rows: int
    offsets: dict[str, int]


class Sample:
    def __init__(
        self, file: IO[bytes], rows: Iterable[Mapping[str, Any]], wanted: Iterable[str]
    ) -> None:
        """Each `wanted` name that is a path, as `attrs.colour` is, becomes a column too."""
        self.rows = 0
        self.paths: set[str] = set()  # The columns that lie inside other fields.
        self._wanted = [IndexColumn(name, "str", nested=True) for name in wanted if is_path(name)]
        self.size_bytes = 0
        self.types: dict[str, set[type]] = {}  # Of each column's values, nulls apart.
        self._file = file
        self._chunks: list[_Chunk] = []
        self._picked: dict[str, list[Any]] = {}
        self._repeats: dict[frozenset[str], Repeats] = {}
        self._take(rows)
        self.picks = sorted(Random(0).sample(range(self.rows), min(self.rows, PICKED_ROWS_MAX)))

    def chunks(self, name: str) -> Iterator[list[Any]]:
        """All of a column, with None where a row lacks it."""
        return (self._load(chunk, name) for chunk in self._chunks)

    def picked(self, name: str) -> list[Any]:
        """A column in a random pick of the rows, which is the same for all, and in their order."""
        if name not in self._picked:
            self._picked[name] = self.at(name, self.picks)
        return self._picked[name]

    def picked_sizes(self) -> list[int]:
        return self.picked(_SIZE)

    def at(self, name: str, numbers: Sequence[int]) -> list[Any]:
        """A column in some rows, given in order. Text is cut once it is too long for a key."""
        found = []
        for chunk in self._chunks:
            start, end = (bisect_left(numbers, chunk.first + n) for n in (0, chunk.rows))
            if start < end:
                values = self._load(chunk, name)
                found += [values[number - chunk.first] for number in numbers[start:end]]
        return [v[:KEY_BYTES_MAX] if isinstance(v, str | bytes) else v for v in found]

    def repeats(self, names: Iterable[str]) -> Repeats:
        """The rows that a key of these columns would overwrite, over the whole sample.

        Equal keys have equal hashes, so no repeat is ever missed.
        """
        key = frozenset(names)
        if any(known <= key and not found.rows for known, found in self._repeats.items()):
            return Repeats(0, [])
        if key not in self._repeats:
            count, examples = 0, list[tuple[int, int]]()
            for bucket in self._buckets(sorted(key)):
                first: dict[int, int] = {}
                later = ((n, m) for code, n in bucket if (m := first.setdefault(code, n)) != n)
                examples = nsmallest(EXAMPLES_MAX, chain(examples, later))
                count += len(first)
            self._repeats[key] = Repeats(self.rows - count, examples)
        return self._repeats[key]

    def clashes(self, names: Iterable[str]) -> int:
        """The rows that a unique index would refuse. It takes any number with a null."""
        count = 0
        for bucket in self._buckets(sorted(names), with_nulls=False):
            codes = Counter(code for code, _ in bucket)
            count += codes.total() - len(codes)
        return count

    def _buckets(
        self, names: list[str], *, with_nulls: bool = True
    ) -> Iterator[Iterator[tuple[int, int]]]:
        """Each row's hash and number, sorted on disk into buckets with few different hashes."""
        count = self.rows // _BUCKET_ROWS + 1
        offsets: dict[int, array[int]] = defaultdict(lambda: array("q"))
        with tempfile.TemporaryFile() as file:
            for chunk in self._chunks:
                columns = [self._hashable(name, self._load(chunk, name)) for name in names]
                heaps: dict[int, list[int]] = defaultdict(list)
                for number, key in enumerate(zip(*columns, strict=True), chunk.first):
                    if with_nulls or None not in key:
                        code = hash(key)
                        heaps[code % count] += code, number
                for bucket, heap in heaps.items():
                    offsets[bucket].append(file.tell())
                    pickle.dump(array("q", heap), file)
            for own in offsets.values():
                yield _read_pairs(file, own)

    def _hashable(self, name: str, values: list[Any]) -> Iterable[Any]:
        """Python hashes -1 as -2. As text, numbers are equal just when they are as keys."""
        kinds = self.types[name]
        if Decimal in kinds:
            return [v if v is None else str(normal_decimal(v)) for v in values]
        if float in kinds:
            return [v if v is None else repr(v + 0.0) for v in values]
        return [v if v is None else repr(v) for v in values] if int in kinds else values

    def _load(self, chunk: _Chunk, name: str) -> list[Any]:
        if name not in chunk.offsets:
            return [None] * chunk.rows
        self._file.seek(chunk.offsets[name])
        values: list[Any] = pickle.load(self._file)
        return values

    def _take(self, rows: Iterable[Mapping[str, Any]]) -> None:
        held: list[Mapping[str, Any]] = []
        sizes: list[int] = []
        cells = size = 0
        for row in rows:
            try:
                sizes.append(HEADER.size + len(encode_fields(row)))
                held.append({**row, **self._inner(row, len(held))} if self._wanted else row)
            except (InvalidRequest, NotAList) as error:
                lacking = "an index needs a list " if isinstance(error, NotAList) else ""
                number = self.rows + len(held) + 1
                raise InvalidRequest(f"row {number:,}: {lacking}{error}") from None
            cells, size = cells + len(row) + 1, size + sizes[-1]
            if cells >= _CHUNK_CELLS or size >= _CHUNK_BYTES:
                self._store(held, sizes)
                held, sizes, cells, size = [], [], 0, 0
        self._store(held, sizes)

    def _inner(self, row: Mapping[str, Any], turn: int) -> dict[str, Any]:
        """The values at the wanted paths. One element stands for its list."""
        found = {}
        for column in (column for column in self._wanted if column.name not in row):
            if column.path.lists:
                values = list(column.path.below(column.path.elements(row, ROW_ELEMENTS_MAX)))
            else:
                values = [column.read(row)]
            if values := [value for value in values if value is not None]:
                found[column.name] = values[turn % len(values)]
                self.types.setdefault(column.name, set()).update(map(type, values))
                self.paths.add(column.name)
        return found

    def _store(self, rows: list[Mapping[str, Any]], sizes: list[int]) -> None:
        offsets = {_SIZE: self._file.tell()}
        pickle.dump(sizes, self._file)
        for name in filter(None, dict.fromkeys(chain.from_iterable(rows))):
            values = [row.get(name) for row in rows]
            self.types.setdefault(name, set()).update(set(map(type, values)) - {type(None)})
            if len(self.types) > COLUMNS_MAX:
                raise InvalidRequest(
                    f"the limit is {COLUMNS_MAX:,} columns, and {reprlib.repr(name)} is one more"
                )
            offsets[name] = self._file.tell()
            pickle.dump(values, self._file)
        self._chunks.append(_Chunk(self.rows, len(rows), offsets))
        self.rows += len(rows)
        self.size_bytes += sum(sizes)


def _read_pairs(file: IO[bytes], offsets: Iterable[int]) -> Iterator[tuple[int, int]]:
    for offset in offsets:
        file.seek(offset)
        numbers = pickle.load(file)
        yield from zip(numbers[::2], numbers[1::2], strict=True)


@contextmanager
def open_sample(rows: Iterable[Mapping[str, Any]], wanted: Iterable[str] = ()) -> Iterator[Sample]:
    with tempfile.TemporaryFile() as file:
        yield Sample(file, rows, wanted)
