import os
import subprocess
import sys
from contextlib import closing
from socket import socket

APP = """
import subprocess, sys
import shardkv

def test_reaches_its_own_cluster(shardkv_db):
    shardkv_db.create_table("mine", hash="key:str")
    with shardkv.connect() as db:
        assert [table.name for table in db.tables()] == ["mine"]
    listed = subprocess.check_output([sys.executable, "-m", "shardkv_cli", "table", "list"])
    assert b"mine" in listed
    protect = ["table", "alter", "mine", "--protect"]  # It is dropped all the same.
    subprocess.check_call([sys.executable, "-m", "shardkv_cli", *protect])

def test_boto3_reaches_it_too(shardkv_db, shardkv_dynamodb):
    import boto3
    client = boto3.client("dynamodb")
    assert client.meta.endpoint_url == shardkv_dynamodb  # Before anything is sent.
    shardkv_db.create_table("ours", hash="key:str")
    assert client.list_tables()["TableNames"] == ["ours"]
"""


def test_the_fixture_hides_the_cluster_that_the_environment_names(tmp_path):
    (tmp_path / "test_app.py").write_text(APP)
    with closing(socket()) as other:
        other.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "SHARDKV_CLUSTER": f"127.0.0.1:{other.getsockname()[1]}",
            "SHARDKV_CA": str(tmp_path / "ca.pem"),
            "SHARDKV_TOKEN": "skv_of_another_cluster",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = [sys.executable, "-m", "pytest", "-q"]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert "2 passed in" in done.stdout, done.stdout
