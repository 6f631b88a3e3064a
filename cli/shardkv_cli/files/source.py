"""A file to import, which can be read more than once even if it came down a pipe."""

import codecs
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from shardkv_cli.terminal import progress
from shardkv_proto.errors import InvalidRequest

LINE_CHARACTERS_MAX = 16 << 20  # The largest row, with every byte escaped, and room to spare.
_GZIP_MAGIC = b"\x1f\x8b"
_PROGRESS_LINES = 2048


class Source:
    def __init__(self, name: str, file: IO[bytes], encoding: str) -> None:
        self.name = name
        self._file = file
        self._encoding = encoding
        self._size = file.seek(0, io.SEEK_END)

    def problem(self, line: int, message: object) -> InvalidRequest:
        return InvalidRequest(f"{self.name}, line {line}: {message}")

    @contextmanager
    def lines(self, activity: str = "") -> Iterator[Iterator[str]]:
        """Read from the start, with a progress bar if the activity has a name."""
        self._file.seek(0)
        zipped = self._file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        self._file.seek(0)
        binary = gzip.GzipFile(fileobj=self._file, mode="rb") if zipped else self._file
        text = io.TextIOWrapper(binary, self._encoding, newline="")
        try:
            with progress(f"{activity} {self.name}", self._size, show=bool(activity)) as advance:
                yield self._read(text, advance)
        finally:
            text.detach()

    def _read(self, text: IO[str], advance: Callable[[int], None]) -> Iterator[str]:
        number = 0
        try:
            while line := text.readline(LINE_CHARACTERS_MAX):
                number += 1
                if len(line) == LINE_CHARACTERS_MAX:
                    raise self.problem(number, "the line is far past the row limit of 1 MiB")
                if number % _PROGRESS_LINES == 0:
                    advance(self._file.tell())
                yield line
        except UnicodeError:
            raise InvalidRequest(
                f"{self.name} is not {self._encoding.removesuffix('-sig')} text: "
                "name its encoding with --encoding, such as cp1252 or utf-16"
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidRequest(f"{self.name} is a damaged gzip file: {error}") from None


def suffix_of(name: str) -> str:
    """`csv` for both rows.csv and ROWS.CSV.gz."""
    return Path(name.lower().removesuffix(".gz")).suffix.removeprefix(".")


@contextmanager
def open_source(path: str, encoding: str = "utf-8") -> Iterator[Source]:
    """`-` is standard input."""
    try:
        "".encode(encoding)
    except LookupError:
        raise InvalidRequest(f"there is no text encoding {encoding!r}") from None
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"  # Drops a byte-order mark.
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
        except OSError as error:
            raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
        if path == "-" or not file.seekable():
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, spool)
            file = spool
        yield Source("standard input" if path == "-" else Path(path).name, file, encoding)
