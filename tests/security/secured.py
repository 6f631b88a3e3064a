"""A secured cluster, as each kind of caller sees it."""

import grpc

import shardkv
from shardkv_deploy.chaos.probes import BareSession, read_map
from shardkv_net.credentials import Credentials
from shardkv_proto import access, admin
from tests.cli.running import Shell
from tests.dashboard.sites import Site
from tests.dynamodb.clients import client_of

DIRECT = [("grpc.enable_http_proxy", 0)]


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def refusal(call, *arguments, **options):
    """The code and the details of a call that must fail."""
    try:
        call(*arguments, timeout=30, **options)
    except grpc.RpcError as error:
        return error.code(), error.details()
    raise AssertionError("the call was served")


class Secured:
    def __init__(self, cluster, admin_client):
        self.cluster = cluster
        self.admin = admin_client
        self.ca = cluster.secrets / "ca.pem"
        self.tokens = {"admin": (cluster.secrets / "admin.token").read_text().strip()}
        self.tokens |= {role: self.new_token(f"{role}-only", role) for role in ("read", "write")}

    def new_token(self, name, role):
        secret = access.new_secret()
        self.admin.admin(admin.CreateToken(name, role, access.digest_of(secret)))
        return secret

    def connect(self, token, entry="router1", **options):
        return shardkv.connect(self.cluster.address_of(entry), token=token, ca=self.ca, **options)

    def site(self):
        return Site(self.cluster.state.dashboard, self.ca)

    def dynamodb(self, key, service="dynamodb"):
        return client_of(
            self.cluster.dynamodb,
            service,
            validate=False,
            verify=str(self.ca),
            aws_access_key_id=key.aws_access_key_id,
            aws_secret_access_key=key.aws_secret_access_key,
        )

    def shell(self, token, entry="router1", ca=None):
        return Shell(
            SHARDKV_CLUSTER=self.cluster.address_of(entry),
            SHARDKV_CA=str(self.ca if ca is None else ca),
            SHARDKV_TOKEN=token,
        )

    def channel(self, address):
        """As a client in any language would open it."""
        tls = grpc.ssl_channel_credentials(self.ca.read_bytes())
        return grpc.secure_channel(address, tls, DIRECT)

    def session(self, address, token, service="session"):
        return BareSession(address, 60, Credentials.of_client(token, self.ca), service)

    def client_map(self, token=None):
        credentials = Credentials.of_client(token or self.tokens["admin"], self.ca)
        return read_map(self.cluster.address, credentials)


class Teams:
    """The shop has tokens of each role for `shop_*`. The table `payroll` is another team's."""

    def __init__(self, secured):
        db = secured.admin
        self.own = db.create_table("shop_items", hash="id:str", partitions=3)
        self.own.create_index("by_size", on="size:int", scope="global")
        self.other = db.create_table("payroll", range="id:str", split_at=["hush"])
        self.other.create_index("by_pay", on="pay:int", scope="global")
        self.other.put({"id": "ada", "pay": 100})
        self.tokens = {
            role: db.create_token(f"shop-{role}", role, tables="shop_*").token
            for role in ("read", "write", "admin")
        }
        self.keys = {
            role: db.create_token(f"shop-{role}-key", role, tables="shop_*", aws=True)
            for role in ("write", "admin")
        }
