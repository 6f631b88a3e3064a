"""Fixtures for testing applications against a real cluster.

pytest loads this in every project that has shardkv installed, so it imports the rest only on use.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from shardkv import Database
    from shardkv_deploy.local import LocalCluster


@pytest.fixture(scope="session")
def shardkv_cluster() -> Iterator[LocalCluster]:
    """A throwaway cluster of three nodes, shared by the whole test run.

    The environment names it, so `shardkv.connect()` and subprocesses reach it and no other.
    """
    from shardkv_deploy.testing import temporary_cluster

    with temporary_cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDKV_CLUSTER", cluster.address)
        patch.setenv("SHARDKV_DIR", str(cluster.directory))
        for name in ("SHARDKV_CA", "SHARDKV_TOKEN"):
            patch.setenv(name, "")  # If they were unset, a .env file could fill them in again.
        yield cluster


@pytest.fixture
def shardkv_db(shardkv_cluster: LocalCluster) -> Iterator[Database]:
    """A client of `shardkv_cluster`. Tables made during the test are dropped after it."""
    from shardkv_proto.admin import SetProperties

    with shardkv_cluster.connect() as db:
        before = {table.name for table in db.tables()}
        yield db
        for table in db.tables():
            if table.name not in before:
                if table.record.protected:  # As an application's own definition may ask.
                    db.admin(SetProperties(table.record.id, protected=False))
                db.drop_table(table.name)


@pytest.fixture
def shardkv_dynamodb(
    shardkv_cluster: LocalCluster, shardkv_db: Database, monkeypatch: pytest.MonkeyPatch
) -> str:
    """The URL of `shardkv_cluster`'s DynamoDB API. Tables made during the test are dropped.

    Meanwhile the environment leads AWS's SDKs there, and gives them a key that AWS does not know.
    """
    for service in ("DYNAMODB", "DYNAMODB_STREAMS"):
        monkeypatch.setenv(f"AWS_ENDPOINT_URL_{service}", shardkv_cluster.dynamodb)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        monkeypatch.delenv(name, raising=False)
    return shardkv_cluster.dynamodb
