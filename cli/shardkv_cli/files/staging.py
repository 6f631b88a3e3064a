"""Checking a whole file before any of it is written."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

from shardkv.internal.loading.staging import RepeatedKey, RepeatedValue, Stage, open_stage
from shardkv_cli.files.readers import Ambiguous, Reader
from shardkv_cli.files.source import Source
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest


@contextmanager
def stage(
    source: Source, reader: Reader, schema: Schema, set_aside: IO[str] | None = None, **options: Any
) -> Iterator[Stage]:
    """Raises for the first bad row, unless there is a file in which to set such rows aside."""
    with open_stage(schema, **options) as staged:
        with closing(reader.records("checking")) as records:
            for place, record in records:
                try:
                    staged.add(place, *staged.split_expiry(reader.row(record)))
                except Ambiguous as error:
                    raise source.problem(place, error) from None
                except InvalidRequest as error:
                    if set_aside is None:
                        hint = "--skip-bad FILE sets bad rows aside"
                        raise source.problem(place, f"{error} ({hint})") from None
                    set_aside.write("" if staged.skipped else reader.heading)
                    set_aside.write(reader.text(record))
                    staged.skip(place, error)
        try:
            for _ in staged.finish():
                pass
        except RepeatedValue as error:
            raise source.problem(error.place, str(error)) from None
        except RepeatedKey as error:
            hint = "give --on-duplicate last to keep the later one"
            raise source.problem(error.place, f"{error}; {hint}") from None
        yield staged
