"""A cluster's certificate authority, and the folder of secrets that is made with it.

ca.pem, ca.key      the authority. Clients get the first; no server needs the second
admin.token         the first admin token
aws.key             what the secrets of DynamoDB access keys are derived with
members/NAME/       for the --tls of one router or node
zookeeper-server/   for ZooKeeper: a certificate, from an authority that signs nothing else
zookeeper-client/   for routers: that authority's certificate, and digest credentials
"""

import os
import secrets
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from shardkv_deploy.constraints import alternative_name, constraints_for, covers, names_in
from shardkv_net.credentials import (
    AUTHORITY_FILE,
    AWS_KEY_FILE,
    IDENTITY_FILE,
    MEMBER_NAME,
    SEED_FILE,
    labelled_for_grpc,
    read_secret,
)
from shardkv_proto import access
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound

KEY_FILE = "ca.key"
TOKEN_FILE = "admin.token"
AUTHORITY_DAYS = 3650
MEMBER_DAYS = 730

_CLOCK_SKEW = timedelta(days=1)
_USUAL_HOSTS = (MEMBER_NAME, "localhost", "127.0.0.1", "::1")
_USES = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class _Signer:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate


def create(
    folder: Path,
    members: Sequence[str],
    *,
    hosts: Sequence[str] = (),
    allowed: Sequence[str] = (),
    zookeeper_hosts: Sequence[str] = (),
    days: int = MEMBER_DAYS,
) -> None:
    """Make an authority and all that goes with it. One that is there already is never replaced.

    It can vouch only for `hosts`, and for the hosts, domains and networks that are `allowed`.
    """
    if any((folder / name).exists() for name in (KEY_FILE, AUTHORITY_FILE, TOKEN_FILE)):
        raise ConditionFailed(
            f"{folder} already holds an authority; `shardkv security issue` adds a member to it"
        )
    _check(members, [*hosts, *zookeeper_hosts])
    authority = _new_authority("shardkv authority", [*hosts, *allowed])
    _write(folder / KEY_FILE, _key_pem(authority.key))
    _write(folder / AUTHORITY_FILE, authority.certificate.public_bytes(_PEM), mode=0o644)
    _seed(folder, "admin", access.new_secret())
    issue(folder, members, hosts=hosts, days=days)
    if zookeeper_hosts:
        _equip_zookeeper(folder, zookeeper_hosts)


def issue(
    folder: Path, members: Sequence[str], *, hosts: Sequence[str] = (), days: int = MEMBER_DAYS
) -> None:
    """Make or renew the folders of some members.

    `hosts` are only for clients in other languages, which check the name that they connect to.
    """
    _check(members, hosts)
    authority = _load(folder)
    allowed = names_in(authority.certificate)
    if refused := [host for host in hosts if allowed and not covers(allowed, host)]:
        cure = shlex.join(["shardkv", "security", "allow", str(folder), *refused])
        raise ConditionFailed(
            f"the authority may not vouch for {', '.join(refused)}: run `{cure}`, and give the new "
            f"{AUTHORITY_FILE} to every member and client. "
            "Or leave --host out: only browsers, AWS SDKs and gRPC clients need it"
        )
    if not (folder / AWS_KEY_FILE).exists():
        _write(folder / AWS_KEY_FILE, f"{secrets.token_hex(32)}\n".encode())
    for member in members:
        home = member_folder(folder, member)
        identity = _member_identity(authority, member, [*_USUAL_HOSTS, *hosts], days)
        _write(home / IDENTITY_FILE, identity)
        for shared in (AUTHORITY_FILE, SEED_FILE, AWS_KEY_FILE):
            _write(home / shared, (folder / shared).read_bytes())


def allow(folder: Path, names: Sequence[str]) -> list[str]:
    """Let the authority vouch for more names, and return all that it now may.

    It keeps its key, so whatever it has signed stays good. One that had no limits is limited to
    these names and its members' hosts, and those members get the certificates that gRPC then needs.
    """
    old = _load(folder)
    members = {path: _terms_of(path) for path in (folder / "members").glob(f"*/{IDENTITY_FILE}")}
    before = names_in(old.certificate)
    kept = before or [host for hosts, _ in members.values() for host in hosts]
    new = _self_signed(old.certificate.subject, old.key, [*kept, *names]).certificate
    bundle = x509.load_pem_x509_certificates((folder / AUTHORITY_FILE).read_bytes())
    pem = b"".join((new if each == old.certificate else each).public_bytes(_PEM) for each in bundle)
    for path, (hosts, days) in members.items():
        if before is None:
            _write(path, _member_identity(_Signer(old.key, new), path.parent.name, hosts, days))
        _write(path.parent / AUTHORITY_FILE, pem)
    _write(folder / AUTHORITY_FILE, pem, mode=0o644)  # Last, so that running it again finishes it.
    return names_in(new) or []


def is_limited(folder: Path) -> bool:
    return names_in(_load(folder).certificate) is not None


def _terms_of(identity: Path) -> tuple[list[str], int]:
    """A member's hosts, and the days that its certificate has left."""
    try:
        certificate = x509.load_pem_x509_certificate(identity.read_bytes())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        raise InvalidRequest(f"{identity} is damaged: renew it with `security issue`") from None
    left = certificate.not_valid_after_utc - datetime.now(UTC)
    return [str(name.value) for name in names], max(left.days + 1, 1)


def recover(folder: Path) -> str:
    """Replace the admin token here with a new one, for routers to record. Returns its name."""
    _load(folder)
    secret = access.new_secret()
    name = f"admin-{secrets.token_hex(3)}"
    _seed(folder, name, secret)
    for seed in (folder / "members").glob(f"*/{SEED_FILE}"):
        _write(seed, (folder / SEED_FILE).read_bytes())
    return name


def member_folder(folder: Path, member: str) -> Path:
    return folder / "members" / member


def _check(members: Sequence[str], hosts: Sequence[str]) -> None:
    for member in members:
        check_name("member", member)
    for host in hosts:
        alternative_name(host)


def _seed(folder: Path, name: str, secret: str) -> None:
    _write(folder / TOKEN_FILE, f"{secret}\n".encode())
    _write(folder / SEED_FILE, f"{access.digest_of(secret)} {name}\n".encode())


def _equip_zookeeper(folder: Path, hosts: Sequence[str]) -> None:
    """With an authority apart, ZooKeeper cannot pass for a member, nor a member join its quorum."""
    authority = _new_authority("shardkv ZooKeeper authority", hosts)
    server, client = folder / "zookeeper-server", folder / "zookeeper-client"
    _write(server / IDENTITY_FILE, _identity(authority, "zookeeper", hosts, AUTHORITY_DAYS))
    for home in (server, client):
        _write(home / AUTHORITY_FILE, authority.certificate.public_bytes(_PEM))
    _write(client / "credentials", f"shardkv:{secrets.token_urlsafe(32)}\n".encode())


def _load(folder: Path) -> _Signer:
    if not (folder / KEY_FILE).exists():
        raise NotFound(f"{folder} holds no {KEY_FILE}; `shardkv security init` makes an authority")
    try:
        key = serialization.load_pem_private_key(read_secret(folder / KEY_FILE), None)
        certificates = x509.load_pem_x509_certificates((folder / AUTHORITY_FILE).read_bytes())
    except (ValueError, TypeError):
        raise InvalidRequest(f"the authority in {folder} is damaged") from None
    for certificate in certificates:  # There are two while one authority takes over from another.
        if isinstance(key, ec.EllipticCurvePrivateKey) and (
            certificate.public_key() == key.public_key()
        ):
            return _Signer(key, certificate)
    raise InvalidRequest(f"{KEY_FILE} in {folder} is not the key of its {AUTHORITY_FILE}")


def _new_authority(title: str, names: Sequence[str]) -> _Signer:
    key = ec.generate_private_key(ec.SECP256R1())
    return _self_signed(_name(f"{title} {secrets.token_hex(4)}"), key, names)


def _self_signed(name: x509.Name, key: ec.EllipticCurvePrivateKey, hosts: Sequence[str]) -> _Signer:
    """It can vouch only for these hosts, and only for TLS."""
    certificate = (
        _draft(name, name, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(authority=True), critical=True)
        .add_extension(constraints_for([*_USUAL_HOSTS, *hosts]), critical=True)
        .sign(key, hashes.SHA256())
    )
    return _Signer(key, certificate)


def _identity(authority: _Signer, name: str, hosts: Sequence[str], days: int) -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return _key_pem(key) + _certify(authority, key, name, map(alternative_name, hosts), days)


def _member_identity(authority: _Signer, name: str, hosts: Sequence[str], days: int) -> bytes:
    """With further certificates for gRPC, as `Credentials.serving_grpc` explains."""
    key = ec.generate_private_key(ec.SECP256R1())
    names = list(dict.fromkeys(map(alternative_name, hosts)))
    identity = _key_pem(key) + _certify(authority, key, name, names, days)
    if names_in(authority.certificate) is None:
        return identity
    host_names = [each for each in names if isinstance(each, x509.DNSName)]
    identity += labelled_for_grpc(_certify(authority, key, name, host_names, days), MEMBER_NAME)
    for address in (str(each.value) for each in names if each not in host_names):
        as_text = [x509.UniformResourceIdentifier(address)]
        identity += labelled_for_grpc(_certify(authority, key, address, as_text, days), address)
    return identity


def _certify(
    authority: _Signer,
    key: ec.EllipticCurvePrivateKey,
    name: str,
    hosts: Iterable[x509.GeneralName],
    days: int,
) -> bytes:
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    return (
        _draft(_name(name), authority.certificate.subject, key, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_key_usage(authority=False), critical=True)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(signed_by, critical=False)
        .sign(authority.key, hashes.SHA256())
        .public_bytes(_PEM)
    )


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(_USES, critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _key_usage(*, authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not authority,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text[:64])])


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _write(path: Path, data: bytes, mode: int = 0o600) -> None:
    """The file appears whole, and is at no moment open to others."""
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0, delete=False) as draft:
        draft.write(data)
        os.fchmod(draft.fileno(), mode)
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)
