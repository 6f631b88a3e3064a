import re
import signal
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests import omissions

# A shell ignores Ctrl-C in what it starts in the background, and the commands under test would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.pluginmanager.register(omissions)
    # A busy machine is not a failure, and only a soak draws new examples each time.
    settings.register_profile(
        "shardkv",
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
        derandomize=config.option.markexpr != "soak",
    )
    settings.load_profile("shardkv")


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    from tests.zookeeper import ZooKeeper

    with ZooKeeper(tmp_path_factory.mktemp("zookeeper")) as server:
        yield server


@pytest.fixture(scope="session")
def _swift(tmp_path_factory):
    from shardkv_proto.errors import Error
    from tests import swift

    try:
        swift.files()
    except Error as error:
        pytest.skip(f"needs Debian's packages of OpenStack Swift: {error}")
    with swift.swift(tmp_path_factory.mktemp("swift")) as url:
        yield url


@pytest.fixture
def s3(_swift, monkeypatch):
    """A client of a real S3 server, which has the bucket `backups`. AWS's variables name it too."""
    import boto3
    from botocore.config import Config

    from tests import swift

    swift.use(monkeypatch, _swift)
    config = Config(request_checksum_calculation="when_required")
    client = boto3.Session().client("s3", config=config)
    if not client.list_buckets()["Buckets"]:
        client.create_bucket(Bucket=swift.BUCKET)
    yield client
    client.close()


@pytest.fixture(scope="session")
def _shared(zookeeper):
    from shardkv_deploy.testing import temporary_cluster

    with (
        temporary_cluster(nodes=3, routers=2, zookeeper=f"{zookeeper.hosts}/shared") as shared,
        shared.connect(timeout=60) as janitor,
    ):
        yield shared, janitor


@pytest.fixture
def cluster(_shared):
    """Three nodes and two routers, with no tables. A test that breaks things makes its own."""
    shared, janitor = _shared
    yield shared
    for table in janitor.tables():
        janitor.drop_table(table.name)


@pytest.fixture
def db(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture
def name(request):
    """A table name that no other test has."""
    test = re.sub(r"\W", "_", request.node.name.removeprefix("test_"), flags=re.ASCII)
    return f"{test[:30]}_{uuid.uuid4().hex[:8]}"
