import pytest

from tests.dynamodb.clients import client_of


@pytest.fixture(autouse=True)
def _no_aws(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def dynamodb(cluster):
    """boto3's client, at the shared cluster's first router."""
    return client_of(cluster.dynamodb)


@pytest.fixture
def streams(cluster):
    return client_of(cluster.dynamodb, "dynamodbstreams")
