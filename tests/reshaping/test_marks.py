import pytest
from msgspec.msgpack import encode

from shardkv_proto.limits import INT_MAX
from shardkv_proto.rows import stored_row
from shardkv_server.core.features.rekey.shadow import is_mark
from shardkv_server.core.partition.outbox.messages import Update


@pytest.mark.parametrize("version", [0, 1, INT_MAX])
def test_a_mark_is_told_from_an_outbox_of_any_length(version):
    assert is_mark(stored_row(version, b""))
    update = Update(0xCF, b"entry", b"position", version, True)
    assert not any(is_mark(encode([update] * count)) for count in (*range(20), 0xCF00))
