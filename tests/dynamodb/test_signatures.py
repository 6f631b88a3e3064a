"""A secured cluster's port: HTTPS, signatures, roles and revocation."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from botocore import auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from shardkv_deploy.testing import temporary_cluster
from shardkv_gateway.dynamodb.api import OPERATIONS
from shardkv_net.credentials import read_aws_key
from shardkv_proto.errors import InvalidRequest
from tests.cli.running import Shell
from tests.dashboard.sites import Site
from tests.dynamodb.clients import client_of

ITEM = {"id": {"S": "ada"}}


class Secured:
    def __init__(self, cluster):
        self.cluster, self.ca = cluster, str(cluster.secrets / "ca.pem")
        token = (cluster.secrets / "admin.token").read_text().strip()
        self.shell = Shell(SHARDKV_CLUSTER=cluster.address, SHARDKV_CA=self.ca, SHARDKV_TOKEN=token)
        self.shell.run("table create users --hash id:str")
        self.keys = {role: self.new_key(f"{role}-key", role) for role in ("read", "write", "admin")}

    def new_key(self, name, role):
        printed = self.shell.run(f"token create {name} --role {role} --aws").stdout
        return {k.lower(): v for k, v in (line.split("=") for line in printed.splitlines())}

    def client(self, key):
        return client_of(self.cluster.dynamodb, verify=self.ca, **key)

    def signed(self, service="dynamodb", region="eu-west-1", path="/", **headers):
        headers = {"X-Amz-Target": "DynamoDB_20120810.ListTables", **headers}
        request = AWSRequest("POST", self.cluster.dynamodb + path, headers, data=b"{}")
        key = Credentials(*self.keys["admin"].values())
        auth.SigV4Auth(key, service, region).add_auth(request)
        return dict(request.headers)

    def outcome(self, headers, body="{}", path="/"):
        answer = Site(self.cluster.dynamodb, self.ca).request(path, body, **headers)
        fields = json.loads(answer.text)
        return "ok" if answer.status == 200 else f"{fields['__type']}: {fields['message']}"


@pytest.fixture(scope="module")
def secured():
    with temporary_cluster(nodes=1, secure=True) as cluster:
        yield Secured(cluster)


def code_of(call, **request):
    try:
        call(**request)
    except ClientError as error:
        return error.response["Error"]["Code"]
    return "ok"


@pytest.mark.parametrize(("role", "allowed"), [("read", 1), ("write", 2), ("admin", 3)])
def test_a_key_has_its_tokens_role(secured, role, allowed):
    client, tags = secured.client(secured.keys[role]), [{"Key": "a", "Value": "b"}]
    arn = client.describe_table(TableName="users")["Table"]["TableArn"]
    codes = [
        code_of(client.get_item, TableName="users", Key=ITEM),
        code_of(client.put_item, TableName="users", Item=ITEM),
        code_of(client.tag_resource, ResourceArn=arn, Tags=tags),
    ]
    assert codes == ["ok"] * allowed + ["AccessDeniedException"] * (3 - allowed)


def test_only_calls_that_read_are_open_to_the_read_role():
    reads = ("Get", "BatchGet", "TransactGet", "Query", "Scan", "Describe", "List")
    writes = {"PutItem", "UpdateItem", "DeleteItem", "BatchWriteItem", "TransactWriteItems"}
    for name, operation in OPERATIONS.items():
        needed = "read" if name.startswith(reads) else "write" if name in writes else "admin"
        assert (name, operation.role) == (name, needed)


def test_a_revoked_key_stops_working_on_a_connection_that_is_open(secured):
    client = secured.client(secured.new_key("brief", "read"))
    assert code_of(client.list_tables) == "ok"
    secured.shell.run("token revoke brief")
    secured.client(secured.keys["read"]).list_tables()  # It brings the port's map up to date.
    assert code_of(client.list_tables) == "UnrecognizedClientException"


def test_only_a_keys_own_secret_signs_for_it(secured):
    admin, reader = secured.keys["admin"], secured.keys["read"]
    borrowed = admin | {"aws_secret_access_key": reader["aws_secret_access_key"]}
    assert code_of(secured.client(borrowed).list_tables) == "InvalidSignatureException"
    assert code_of(secured.client({}).list_tables) == "UnrecognizedClientException"
    assert "MissingAuthenticationToken" in secured.outcome({})
    token = (secured.cluster.secrets / "admin.token").read_text().strip()
    assert "IncompleteSignature" in secured.outcome({"Authorization": f"Bearer {token}"})


def test_a_signature_covers_the_body_the_target_and_the_signed_headers(secured):
    headers, path = secured.signed(Note=" two   words "), "/?b=2&a=1"
    assert secured.outcome(headers) == "ok"
    assert secured.outcome(secured.signed(path=path), path=path) == "ok"
    altered = [
        secured.outcome(headers, body='{"Limit": 1}'),
        secured.outcome(headers, path=path),
        secured.outcome(headers | {"X-Amz-Target": "DynamoDB_20120810.DeleteTable"}),
        secured.outcome(headers | {"Host": "localhost"}),
        secured.outcome(headers | {"Note": "other \xff words"}),
    ]
    assert all("does not match the signature" in each for each in altered), altered
    assert "correct service" in secured.outcome(secured.signed(service="s3"))


def test_a_signature_that_leaves_out_the_operation_is_refused(secured, monkeypatch):
    monkeypatch.setattr(auth, "SIGNED_HEADERS_BLACKLIST", ["x-amz-target"])
    assert "'x-amz-target' must be a 'SignedHeader'" in secured.outcome(secured.signed())


@pytest.mark.parametrize(
    ("minutes", "outcome"),
    [(-16, "Signature expired"), (-10, "ok"), (10, "ok"), (20, "Signature not yet current")],
)
def test_a_callers_clock_may_be_a_quarter_of_an_hour_off(secured, monkeypatch, minutes, outcome):
    then = datetime.now(UTC) + timedelta(minutes=minutes)
    monkeypatch.setattr(auth, "get_current_datetime", lambda: then)
    assert outcome in secured.outcome(secured.signed())


def test_no_secret_is_in_the_metadata_or_the_log(secured):
    cluster = secured.cluster
    files = [cluster.log_path("router1"), *cluster.data_dir("router1").rglob("*")]
    stored = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"admin-key" in stored
    secrets = [key["aws_secret_access_key"].encode() for key in secured.keys.values()]
    assert not [each for each in (*secrets, read_aws_key(cluster.secrets)) if each in stored]


def test_a_folder_from_before_the_api_says_how_to_get_its_key(tmp_path):
    with pytest.raises(InvalidRequest, match="shardkv security issue"):
        read_aws_key(tmp_path)
