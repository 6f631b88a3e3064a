"""The overlay that secures the Compose cluster, used as its page says."""

import json

import pytest

import shardkv
from tests.compose.stack import Stack, run
from tests.dynamodb.clients import client_of

pytestmark = pytest.mark.compose


@pytest.fixture
def stack():
    stack = Stack("compose.secure.yaml")
    stack.down("--volumes")  # Whatever an interrupted run left.
    try:
        stack.compose("build")
        yield stack
    finally:
        print(stack.compose("logs", "--no-color", "--tail", "40"))  # Shown on a failure.
        stack.down("--volumes", "--rmi", "local")


def test_the_overlay_secures_the_cluster(stack, tmp_path):
    stack.compose("up", "-d")
    ca = tmp_path / "ca.pem"
    ca.write_text(stack.compose("run", "--rm", "-T", "secrets", "cat", "/secrets/ca.pem"))
    stack.sign_in(ca, stack.compose("run", "--rm", "-T", "secrets", "cat", "/secrets/admin.token"))
    stack.wait_healthy()

    assert "zookeeper1:2281" in stack.status()["metadata"]
    stack.shardkv("table", "create", "kv", "--hash", "key:str")
    stack.shardkv("put", "kv", "greeting", "hello")
    assert json.loads(stack.shardkv("get", "kv", "greeting"))["value"] == "hello"

    made = json.loads(stack.shardkv("token", "create", "app", "--role", "read", "--aws", "--json"))
    key = {name: value for name, value in made.items() if name.startswith("aws_")}
    client = client_of(f"https://localhost:{stack.dynamodb['router2']}", verify=str(ca), **key)
    assert "TableNames" in client.list_tables()

    for authority, complaint in (("", "needs TLS"), (ca, "needs a token")):
        db = shardkv.connect(f"127.0.0.1:{stack.ports['router2']}", token="", ca=authority)
        with db, pytest.raises(shardkv.Denied, match=complaint):
            db.tables()
    for service in ("router1", "node1"):
        files = run("docker", "exec", stack.containers()[service]["Id"], "ls", "/tls").split()
        assert files == ["admin.sha256", "aws.key", "ca.pem", "identity.pem"]
    stack.compose("exec", "-T", "node1", "python3", "-c", "import shardkv.internal.backups.s3")
