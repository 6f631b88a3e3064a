import uuid

import pytest

from shardkv_deploy.testing import temporary_cluster
from tests.security.secured import Secured, Teams


@pytest.fixture(scope="module")
def secured():
    """Three nodes and a router with TLS and tokens, and a table `t`. Tests leave it whole."""
    with temporary_cluster(secure=True, dashboards=True) as cluster, cluster.connect() as admin:
        admin.create_table("t", range="id:int", split_at=[10, 20])
        yield Secured(cluster, admin)


@pytest.fixture(scope="module")
def teams(secured):
    return Teams(secured)


@pytest.fixture
def token_name():
    return f"token-{uuid.uuid4().hex[:8]}"
