"""Choosing the reader for a file, by its name or else by its content."""

import re
from dataclasses import replace
from itertools import islice

from shardkv_cli.files.delimited import DelimitedReader
from shardkv_cli.files.objects import JsonLinesReader, JsonStreamReader
from shardkv_cli.files.parquet import MAGIC, ParquetReader
from shardkv_cli.files.readers import Reader, ReadOptions
from shardkv_cli.files.source import Source, suffix_of

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet")

_PIECE_CHARACTERS = 1 << 16
_JSON_START = re.compile(r"\{|\[\s*(\{|\]|$)|$")  # But not a header such as [id],[name].


def open_reader(source: Source, options: ReadOptions) -> Reader:
    format = options.format or suffix_of(source.name).replace("ndjson", "jsonl")
    with source.binary() as binary:
        start = binary.read(len(MAGIC) + 1)
    if format == "parquet" or (start[:-1] == MAGIC and start[-1:] < b" " and not options.format):
        return ParquetReader(source, options)
    with source.lines(piece=_PIECE_CHARACTERS) as lines:
        first, second = [*islice(filter(None, map(str.strip, lines)), 2), "", ""][:2]
    if format not in FORMATS:
        format = "jsonl" if _JSON_START.match(first) and not options.delimiter else "csv"
    if format in ("csv", "tsv"):
        if options.format == "tsv":
            options = replace(options, delimiter=options.delimiter or "\t")
        return DelimitedReader(source, options)
    # Line by line where possible, since a line that is not JSON then spoils no other.
    if first.startswith("[") or (first.startswith("{") and second.startswith('"')):
        return JsonStreamReader(source, options)
    return JsonLinesReader(source, options)
