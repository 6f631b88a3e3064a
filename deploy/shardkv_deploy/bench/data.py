"""The rows and the choice of keys, made beforehand so that callers spend their time calling."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from random import Random
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]

ROW_BYTES = 1_000  # YCSB's ten fields of 100 bytes.
ROWS_MAX = 1_000_000  # Of a data set, which is held in memory.
ZIPFIAN_CONSTANT = 0.99
_DRAWS_MAX = 1 << 18

_random = Random(0)
_BODIES = [{f"field{n}": _random.randbytes(50).hex() for n in range(10)} for _ in range(1021)]


def key_of(number: int) -> str:
    return f"user{number:010}"


def number_of(key: str) -> int:
    return int(key.removeprefix("user"))


def row_of(number: int) -> Row:
    return {"key": key_of(number), **_BODIES[number % len(_BODIES)]}


def rows_of(numbers: Iterable[int]) -> Iterator[Row]:
    return map(row_of, numbers)


class Dataset:
    """The same for every store and every run, given the number of rows."""

    def __init__(self, count: int) -> None:
        random = Random(count)
        draws = min(_DRAWS_MAX, 20 * count)
        weights = list(accumulate((rank + 1) ** -ZIPFIAN_CONSTANT for rank in range(count)))
        scattered = random.sample(range(count), count)  # So that popular rows are not neighbours.
        self.rows = list(rows_of(range(count)))
        self.ranks = random.choices(range(count), cum_weights=weights, k=draws)
        self.popular = [scattered[rank] for rank in self.ranks]  # Numbers of rows.
        self.chances = [random.random() for _ in range(1009)]
        self.lengths = [random.randint(1, 100) for _ in range(1013)]
