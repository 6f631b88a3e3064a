import pytest

from tests.indexes.kinds import KINDS


@pytest.fixture(params=KINDS)
def kind(request):
    """The options of each kind of index in turn."""
    return KINDS[request.param]


@pytest.fixture
def table(db, name):
    return db.create_table(name, hash="id:int", partitions=4)
