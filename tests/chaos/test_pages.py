import mmap
from random import Random

import pytest

from shardkv_deploy.chaos.pages import flip_a_bit
from shardkv_server.disk.environment import open_environment


@pytest.fixture
def path(tmp_path):
    """Leaves that are no longer in use hold the word "before"."""
    with open_environment(tmp_path) as environment:
        for word in (b"before", b"after!"):
            with environment.begin(write=True) as transaction:
                for number in range(100):
                    transaction.put(b"key%03d" % number, word * 40)
    return tmp_path / "data.mdb"


def test_one_bit_flips_in_a_page_that_is_in_use(path):
    sound, kinds = path.read_bytes(), set()
    assert b"before" in sound
    for seed in range(60):
        *_, kind, _, number = flip_a_bit(path, Random(seed)).split()
        difference = int.from_bytes(path.read_bytes(), "little") ^ int.from_bytes(sound, "little")
        assert difference.bit_count() == 1
        page = (difference.bit_length() - 1) // 8 // mmap.PAGESIZE
        assert page == int(number)
        content = sound[page * mmap.PAGESIZE :][: mmap.PAGESIZE]
        assert (b"after!" in content) == (kind == "leaf")
        kinds.add(kind)
        path.write_bytes(sound)
    assert kinds == {"branch", "leaf"}
