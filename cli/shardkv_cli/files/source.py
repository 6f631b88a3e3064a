"""A file or a pipe, perhaps compressed, as something that can be read many times."""

import codecs
import gzip
import io
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, cast

from shardkv_cli.terminal import progress
from shardkv_proto.errors import InvalidRequest

LINE_CHARACTERS_MAX = 16 << 20  # The largest row, with every byte escaped, and room to spare.
TOO_LONG = "it is far past the row limit of 1 MiB"

_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_OLD_EXCEL_MAGIC = b"\xd0\xcf\x11\xe0"
_WORKBOOK_PARTS = {"[Content_Types].xml", "content.xml"}
_PROGRESS_LINES = 512


class Source:
    def __init__(self, name: str, file: IO[bytes], encoding: str) -> None:
        self.name = name
        self._file = file
        self._encoding = encoding
        self._size = file.seek(0, io.SEEK_END)

    def problem(self, place: int | str, message: object) -> InvalidRequest:
        place = f"line {place}" if isinstance(place, int) else place
        return InvalidRequest(f"{self.name}, {place}: {message}")

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """The content from its start. A reading that is under way can go on afterwards."""
        with ExitStack() as stack:
            stack.callback(self._file.seek, self._file.tell())
            try:
                yield self._unpack(stack)
            except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error) as error:
                raise InvalidRequest(f"{self.name} is damaged or cut short: {error}") from None

    def _unpack(self, stack: ExitStack) -> IO[bytes]:
        self._file.seek(0)
        magic = self._file.read(len(_ZIP_MAGIC))
        self._file.seek(0)
        workbook = InvalidRequest(f"{self.name} is a workbook: save its sheet as CSV in UTF-8")
        if magic.startswith(_GZIP_MAGIC):
            return cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "rb", fileobj=self._file)))
        if magic == _OLD_EXCEL_MAGIC:
            raise workbook
        if magic != _ZIP_MAGIC:
            return self._file
        archive = stack.enter_context(zipfile.ZipFile(self._file))
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
        if _WORKBOOK_PARTS.intersection(names):
            raise workbook
        if len(names) != 1:
            raise InvalidRequest(f"{self.name} holds {len(names)} files: unzip it, and name one")
        try:
            return stack.enter_context(archive.open(names[0]))
        except RuntimeError:
            raise InvalidRequest(f"{self.name} is encrypted or oddly packed: unzip it") from None

    def lines(self, activity: str = "", piece: int = 0) -> "closing[Generator[str, None, None]]":
        """Read from the start, with a progress bar if the activity has a name.

        Given `piece`, longer lines come in pieces of that many characters, and have no limit.
        """
        return closing(self._read(activity, piece or LINE_CHARACTERS_MAX))

    def _read(self, activity: str, piece: int) -> Generator[str, None, None]:
        bar, number = progress(f"{activity} {self.name}", self._size, show=bool(activity)), 1
        try:
            with self.binary() as binary, bar as advance, ExitStack() as stack:
                text = io.TextIOWrapper(binary, self._encoding, newline="")
                stack.callback(text.detach)
                while line := text.readline(piece):
                    if len(line) == LINE_CHARACTERS_MAX:
                        raise self.problem(number, TOO_LONG)
                    number += len(line) < piece
                    if number % _PROGRESS_LINES == 0 or len(line) == piece:
                        advance(self._file.tell())
                    yield line
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # The decoder reads ahead.
                number += len((error.object[: error.start] + b".").splitlines()) - 1
            raise self.problem(
                number,
                f"it is not {self._encoding.removesuffix('-sig')} text: "
                "name its encoding with --encoding, such as cp1252 or utf-16",
            ) from None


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
