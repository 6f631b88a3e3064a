import pytest

from tests.zookeeper import ZooKeeper


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    with ZooKeeper(tmp_path_factory.mktemp("ensemble"), members=3) as members:
        yield members
