"""Choosing the reader for a file, by its name or else by its content."""

import re
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice

from shardkv.internal.loading.expiry import FIELD
from shardkv_cli.files.delimited import DelimitedReader
from shardkv_cli.files.objects import JsonLinesReader, JsonStreamReader
from shardkv_cli.files.readers import Reader, ReadOptions
from shardkv_cli.files.source import Source, suffix_of
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.extras import install_line

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet")

_PARQUET = b"PAR1"
_PIECE_CHARACTERS = 1 << 16
_JSON_START = re.compile(r"\{|\[\s*(\{|\]|$)|$")  # But not a header such as [id],[name].


def require_pyarrow() -> None:
    if not find_spec("pyarrow"):
        raise InvalidRequest(f"Parquet needs pyarrow: {install_line('parquet')}")


def open_reader(source: Source, options: ReadOptions) -> Reader:
    format = options.format or suffix_of(source.name).replace("ndjson", "jsonl")
    with source.binary() as binary:
        start = binary.read(len(_PARQUET) + 1)
    if format == "parquet" or (start[:-1] == _PARQUET and start[-1:] < b" " and not options.format):
        require_pyarrow()
        from shardkv_cli.files.parquet import ParquetReader

        return ParquetReader(source, options)
    with source.lines(piece=_PIECE_CHARACTERS) as lines:
        first, second = [*islice(filter(None, map(str.strip, lines)), 2), "", ""][:2]
    if format not in FORMATS:
        format = "jsonl" if _JSON_START.match(first) and not options.delimiter else "csv"
    if format in ("csv", "tsv"):
        if options.format == "tsv":
            options = replace(options, delimiter=options.delimiter or "\t")
        # The expiry is known, so it has no type chosen for it, and its name may be respelled.
        return DelimitedReader(source, replace(options, indexed={FIELD: "str", **options.indexed}))
    # Line by line where possible, since a line that is not JSON then spoils no other.
    if first.startswith("[") or (first.startswith("{") and second.startswith('"')):
        return JsonStreamReader(source, options)
    return JsonLinesReader(source, options)
