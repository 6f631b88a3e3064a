"""What proves who is who: a client's authority and token, and a member's folder of files."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from shardkv_proto import protocol
from shardkv_proto.errors import InvalidRequest

# Every member's certificate bears this name, and callers check it in place of the host's. So a
# server is trusted for what signed it, wherever it runs. The domain is one that nobody can own.
MEMBER_NAME = "member.shardkv.internal"

# The files of a member's folder.
AUTHORITY_FILE = "ca.pem"
IDENTITY_FILE = "identity.pem"  # Its private key, its certificate, and perhaps some for gRPC.
SEED_FILE = "admin.sha256"  # The hash and name of an admin token, for a router to record once.
AWS_KEY_FILE = "aws.key"  # What the secrets of access keys are derived with. All members share it.

_TOKEN = re.compile(r"[!-~]{1,200}")
_CERTIFICATE = b"-----BEGIN CERTIFICATE-----%b-----END CERTIFICATE-----\n"
_FOR_GRPC = re.compile(rb"-----BEGIN GRPC (\S+)-----(.*?)-----END", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Credentials:
    """How to connect. With none of these, a connection is in plain text."""

    authority: bytes | None = None
    identity: bytes | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    # The same as TLS contexts: to call, and for a member's two ports.
    calling: ssl.SSLContext | None = None
    serving_clients: ssl.SSLContext | None = None
    serving_members: ssl.SSLContext | None = None

    def __post_init__(self) -> None:
        if self.token and not self.authority:
            raise InvalidRequest(
                "a token is never sent without TLS: name the cluster's ca.pem in SHARDKV_CA "
                "(or ca=), or unset SHARDKV_TOKEN"
            )

    @classmethod
    def of_client(cls, token: str | None, ca: str | os.PathLike[str] | None) -> Self:
        """None stands for the environment's value, and an empty string for none."""
        token = os.environ.get("SHARDKV_TOKEN", "") if token is None else token
        ca = os.environ.get("SHARDKV_CA", "") if ca is None else ca
        if not isinstance(token, str) or (token and not _TOKEN.fullmatch(token.strip())):
            raise InvalidRequest("the token is malformed: it is one word, which starts with skv_")
        authority, calling = (read_authority(Path(ca)), _trusting(Path(ca))) if ca else (None, None)
        return cls(authority, token=token.strip() or None, calling=calling)

    @classmethod
    def of_member(cls, folder: Path) -> Self:
        path, ca = folder / IDENTITY_FILE, folder / AUTHORITY_FILE
        authority, identity = read_authority(ca), read_secret(path)
        calling, for_members = _trusting(ca), _trusting(ca, ssl.PROTOCOL_TLS_SERVER)
        for_clients = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            for context in (calling, for_clients, for_members):
                context.load_cert_chain(path, password="")
        except ssl.SSLError:
            raise InvalidRequest(f"{path} is not a private key with its certificate") from None
        return cls(authority, identity, None, calling, for_clients, for_members)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """To go with every hello."""
        bearer = (("authorization", f"Bearer {self.token}"),) if self.token else ()
        return ((protocol.HEADER, protocol.OURS), *bearer)

    def serving_grpc(self, host: str) -> list[bytes]:
        """The certificates of a gRPC server at `host`. A caller that sends no name gets the first.

        BoringSSL, which gRPC uses in Python and C++, refuses any certificate that lists an IP
        address if its authority is limited to some addresses. So gRPC has one with only the host
        names, and for each address one that gives it as text: as the common name, which gRPC
        checks on connecting, and as a URI, which it checks at each call.
        """
        assert self.identity
        found = {
            name.decode().replace("_", ":"): _CERTIFICATE % body
            for name, body in _FOR_GRPC.findall(self.identity)
        }
        if not found:
            return [self.identity]
        return [found.get(host.strip("[]"), found["127.0.0.1"]), found[MEMBER_NAME]]


def labelled_for_grpc(certificate: bytes, host: str) -> bytes:
    """Under a label of its own, which other readers of the file pass over. It can have no colon."""
    label = f" GRPC {host.replace(':', '_')}-----"
    return certificate.replace(b" CERTIFICATE-----", label.encode())


PLAIN = Credentials()


def _trusting(authority: Path, side: int = ssl.PROTOCOL_TLS_CLIENT) -> ssl.SSLContext:
    """It insists on a certificate from this authority, and trusts none of the system's."""
    context = ssl.SSLContext(side)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(authority)
    return context


def read_authority(path: Path) -> bytes:
    try:
        _trusting(path)
        return path.read_bytes()
    except ssl.SSLError:
        raise InvalidRequest(f"{path} is not an authority's certificate, in PEM") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None


def read_aws_key(folder: Path) -> bytes:
    path = folder / AWS_KEY_FILE
    if not path.exists():
        raise InvalidRequest(
            f"the DynamoDB API needs {path}: renew the folder with `shardkv security issue`"
        )
    if not re.fullmatch(rb"[0-9a-f]{64}", key := read_secret(path).strip()):
        raise InvalidRequest(f"{path} is damaged: it should hold 64 hexadecimal digits")
    return key


def read_secret(path: Path) -> bytes:
    try:
        if path.stat().st_mode & 0o007:
            raise InvalidRequest(f"{path} is open to every user of this machine: chmod 600 it")
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
