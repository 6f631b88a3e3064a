import pytest

from shardkv_cli.files.formats import open_reader
from shardkv_cli.files.readers import ReadOptions
from shardkv_cli.files.source import open_source
from shardkv_cli.files.staging import stage
from shardkv_proto.encoding.schema import Schema


@pytest.fixture
def read(tmp_path):
    """Check a file as `import` does, and return its rows. `read.notes` is what a user is told."""

    def read(content, *, key="id:int", name="rows", encoding="utf-8", staging=None, **options):
        schema = Schema.parse(hash=key)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        keys = {column.name: column.type for column in schema.columns}
        with open_source(str(path), encoding) as source:
            reader = open_reader(source, ReadOptions(keys=keys, **options))
            with stage(source, reader, schema, **staging or {}) as staged:
                rows = staged.rows
        assert staged.count == len(rows)
        read.notes, read.staged = "\n".join(reader.notes), staged
        read.types = reader.types
        return rows

    return read


@pytest.fixture
def column(read):
    """The values of one column of a CSV file, whose cells start on line 2."""

    def column(cells, type=None, *, separator=",", **options):
        lines = [f'{n}{separator}"{cell}"\n' for n, cell in enumerate(cells)]
        types = {"v": type} if type else {}
        return [
            row["v"] for row in read(f"id{separator}v\n{''.join(lines)}", types=types, **options)
        ]

    return column
