"""The Python client only makes the tables, which Kv cannot."""

import grpc
import pytest

from shardkv_proto.v1.kv_pb2_grpc import KvStub
from tests.grpc.calling import DIRECT


@pytest.fixture
def channel(cluster):
    with grpc.insecure_channel(cluster.address_of("node2"), DIRECT) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return KvStub(channel)


@pytest.fixture
def other(cluster):
    """Another server, which has seen none of the first one's calls."""
    with grpc.insecure_channel(cluster.address_of("router1"), DIRECT) as channel:
        yield KvStub(channel)


@pytest.fixture
def t(db, name):
    """The name of a table with a partition on each node."""
    return db.create_table(name, range="id:int", split_at=[10, 20]).name
