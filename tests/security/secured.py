"""A secured cluster, as each kind of caller sees it."""

import grpc

from shardkv_deploy.chaos.probes import BareSession, read_map
from shardkv_net.credentials import Credentials
from shardkv_proto import access, admin
from tests.cli.running import Shell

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

    def client_map(self):
        return read_map(self.cluster.address, Credentials.of_client(self.tokens["admin"], self.ca))
