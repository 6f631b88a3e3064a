"""The memtable against a plain dict, over LMDB and over the simulator's stand-in for it."""

import asyncio
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkv_server.core.storage import sections
from shardkv_server.core.storage import store as store_module
from shardkv_server.core.storage.deletions import gaps
from shardkv_server.core.storage.store import CHECKPOINT_ITEMS, Damaged, Span, Store
from shardkv_server.core.storage.tallies import Tally
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.environment import open_environment
from shardkv_server.disk.readahead import Readahead
from tests.simulation.disks import MemoryDisk

keys = st.lists(st.sampled_from(b"\x00ab\xff"), min_size=1, max_size=3).map(bytes)
spans = st.builds(
    Span, keys, keys, st.booleans(), st.integers(1, 4), st.integers(1, 12), st.just(True)
)
steps = st.one_of(
    st.dictionaries(keys, st.none() | st.binary(min_size=1, max_size=5), min_size=1),
    st.just("checkpoint"),
    st.dictionaries(keys, st.binary(min_size=1, max_size=5), min_size=2).map(
        lambda run: dict(sorted(run.items()))
    ),
    spans,
)


@contextmanager
def lmdb_disk():
    with (
        tempfile.TemporaryDirectory() as folder,
        open_environment(Path(folder)) as environment,
        closing(DataFile(environment)) as disk,
    ):
        yield disk, lambda changes: asyncio.run(disk.commit(changes))


@contextmanager
def memory_disk():
    disk = MemoryDisk()
    yield disk, disk.commit


def read_all(store, span):
    found = []
    while span.start < span.end:
        items, rest = store.page(span)
        assert len(items) <= span.items_max
        found += items
        span = span._replace(end=rest) if span.reverse else span._replace(start=rest)
    return found


def all_keys(store, span):
    found = []
    while span.start < span.end:
        keys, rest = store.keys(span)
        assert len(keys) <= span.items_max
        found += keys
        span = span._replace(end=rest) if span.reverse else span._replace(start=rest)
    return found


@pytest.mark.parametrize("make_disk", [lmdb_disk, memory_disk])
@given(script=st.lists(steps, max_size=25))
def test_a_store_reads_like_a_sorted_dict_at_every_stage_of_a_checkpoint(make_disk, script):
    model, applying = {}, None
    with make_disk() as (disk, commit), patch.object(store_module, "RUN_ITEMS_MIN", 2):
        store = Store(disk)
        for step in [
            *script,
            Span(b"\0", b"\xff" * 4, False, 3),
            Span(b"\0", b"\xff" * 4, True, 3),
        ]:
            if isinstance(step, dict):
                model |= step
                store.put_many([*step.items()])
            elif isinstance(step, Span):
                inside = [(k, v) for k, v in model.items() if v and step.start <= k < step.end]
                found = [i for i in read_all(store, step) if not i[0].startswith(sections.TALLIES)]
                assert found == sorted(inside, reverse=step.reverse)
                assert [key for key in all_keys(store, step) if model.get(key)] == [*dict(found)]
            elif applying is None:
                applying = store.begin_checkpoint()
            else:
                commit(applying)
                store.finish_checkpoint()
                applying = None
            assert {key: store.get(key) for key in model} == model


@pytest.mark.parametrize("make_disk", [lmdb_disk, memory_disk])
def test_a_run_is_tallied_as_its_rows_would_be_one_by_one(make_disk):
    def rows(numbers, value):
        return [(b"r" + number.to_bytes(2), value) for number in numbers]

    with make_disk() as (disk, commit):
        store = Store(disk)
        store.tallies.settle(sections.FIRST, sections.END, Tally())
        store.put_many(rows([0, 10, 20, 30, 99], b"in the file"))
        commit(store.begin_checkpoint())
        store.finish_checkpoint()
        store.put_many(rows([11], b"on its way there") + rows([20], None))
        store.begin_checkpoint()
        store.put_many(rows([12], b"in the memtable") + rows([30], None))
        store.put_many(rows(range(100), b"new"))
        assert [*store.items(b"r", b"s")] == rows(range(100), b"new")
        assert store.tallies.total(sections.FIRST, sections.END) == Tally.of(
            rows(range(100), b"new")
        )
        store.put_many(rows(range(100, 100 + CHECKPOINT_ITEMS), b"new"))
        assert not store.is_backlogged, "they share pages, so a checkpoint can take more of them"


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("count", "value_bytes"), [(20_000, 300), (300, 9_000)])
def test_readahead_names_the_pages_that_a_walk_needs_next(tmp_path, reverse, count, value_bytes):
    random = Random(0)
    items = [(random.randbytes(60), random.randbytes(value_bytes)) for _ in range(count)]
    with open_environment(tmp_path) as environment, closing(DataFile(environment)) as disk:
        asyncio.run(disk.commit(items))  # In no order, so that neighbours lie apart.
        page_bytes, span = environment.stat()["psize"], Span(b"\x10", b"\xf0", reverse, 20)
        rest = disk.page(span).rest
        following, _ = disk.page(span._replace(**{"end" if reverse else "start": rest}))
        with closing(Readahead(tmp_path / "data.mdb", page_bytes)) as readahead:
            leaves, large_values = readahead.next_extents(span, rest)
    extents = leaves + large_values
    file = (tmp_path / "data.mdb").read_bytes()
    named = b"".join(file[at * page_bytes : (at + pages) * page_bytes] for at, pages in extents)
    assert len(following) == 20 and all(value in named for _, value in following)
    assert len(named) < len(file) * 0.7


def test_a_changed_byte_is_never_returned(tmp_path):
    with open_environment(tmp_path) as environment, closing(DataFile(environment)) as disk:
        asyncio.run(disk.commit([(b"a", b"first value"), (b"b", b"second value")]))
    path = tmp_path / "data.mdb"
    path.write_bytes(path.read_bytes().replace(b"second", b"sekond"))
    with open_environment(tmp_path) as environment, closing(DataFile(environment)) as disk:
        assert disk.get(b"a") == b"first value"
        with pytest.raises(Damaged):
            disk.get(b"b")
        with pytest.raises(Damaged):
            disk.page(Span(b"a", b"c"))
        assert [key for key, _ in disk.page(Span(b"a", b"c", checked=False)).items] == [b"a", b"b"]


points = st.integers(0, 9).map(lambda n: bytes([n]))


@given(points, points, st.lists(st.tuples(points, points).filter(lambda p: p[0] < p[1])))
def test_gaps_are_exactly_what_is_not_covered(start, end, covered):
    def inside(intervals):
        return [n for low, high in intervals for n in range(low[0], high[0])]

    uncovered = [n for n in inside([(start, end)]) if n not in inside(covered)]
    assert inside(gaps(start, end, covered)) == uncovered
