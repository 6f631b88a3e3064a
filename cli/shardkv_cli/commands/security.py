"""`security`, which makes certificates in a folder, and `token`, which talks to a cluster."""

import shlex
from pathlib import Path
from typing import get_args

import click

from shardkv_cli.session import Session, print_json, together, with_session
from shardkv_cli.terminal import note, print_table
from shardkv_proto import access, admin
from shardkv_proto.errors import NotFound

_folder = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
_member_options = together(
    _folder,
    click.argument("members", metavar="MEMBER...", nargs=-1, required=True),
    click.option(
        "--host",
        "hosts",
        multiple=True,
        metavar="HOST",
        help="A name or address that clients in other languages connect to. Repeatable.",
    ),
    click.option(
        "--days",
        type=click.IntRange(1, 3650),
        default=730,
        show_default=True,
        metavar="N",
        help="How long the members' certificates last.",
    ),
)


def client_exports(folder: Path) -> str:
    """A shell line that sets up a client from a folder of secrets, and shows no secret."""
    ca, secret = (shlex.quote(str(folder.absolute() / name)) for name in ("ca.pem", "admin.token"))
    return f"export SHARDKV_CA={ca} SHARDKV_TOKEN=$(cat {secret})"


@click.group()
def security() -> None:
    """Make a cluster's authority, certificates and first token.

    \b
    Example:
      shardkv security init ./secrets router1 node1 node2 node3
      shardkv router --tls ./secrets/members/router1 ...
    """


@security.command()
@_member_options
@click.option(
    "--zookeeper",
    "zookeeper_hosts",
    multiple=True,
    metavar="HOST",
    help="Also make ZooKeeper's certificate and credentials, for this host. Repeatable.",
)
def init(
    folder: Path, members: list[str], hosts: list[str], days: int, zookeeper_hosts: list[str]
) -> None:
    """Make an authority, a folder for each router and node, and an admin token."""
    from shardkv_deploy import authority

    authority.create(folder, members, hosts=hosts, zookeeper_hosts=zookeeper_hosts, days=days)
    note(f"give each router and node its own folder of {folder / 'members'}, with --tls")
    note(f"keep {folder / authority.KEY_FILE} off the servers: only `security` commands need it")
    note(f"for a client: {client_exports(folder)}")


@security.command()
@_member_options
def issue(folder: Path, members: list[str], hosts: list[str], days: int) -> None:
    """Make the folder of a new member, or renew a member's certificate."""
    from shardkv_deploy import authority

    authority.issue(folder, members, hosts=hosts, days=days)
    for member in members:
        print(authority.member_folder(folder, member))


@security.command()
@_folder
def recover(folder: Path) -> None:
    """Make a new admin token, when all are lost."""
    from shardkv_deploy import authority

    name = authority.recover(folder)
    note(f"{folder / authority.TOKEN_FILE} now holds the token {name}")
    note(f"copy {folder / 'admin.sha256'} into the --tls folder of one router, and restart it")


@click.group()
def token() -> None:
    """Create, list and revoke the tokens of a secured cluster.

    \b
    Example:
      shardkv token create web --role write > web.token
      shardkv token revoke web
    """


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(access.Role)), required=True)
@click.option("--aws", is_flag=True, help="Print an access key and secret for the DynamoDB API.")
@with_session
def create(session: Session, name: str, role: access.Role, aws: bool) -> None:
    """Print a new token. The cluster keeps only its hash, so this is the one time it is shown."""
    secret = access.new_secret()
    digest = access.digest_of(secret)
    shown = {"token": secret}
    if aws:
        shown = {
            "aws_access_key_id": access.access_key_of(digest),
            "aws_secret_access_key": session.db.admin(admin.GetAwsSecret(secret)),
        }
    session.db.admin(admin.CreateToken(name, role, digest))
    if session.json:
        print_json({"name": name, "role": role, **shown})
    elif aws:
        print(*(f"{key.upper()}={value}" for key, value in shown.items()), sep="\n")
    else:
        print(secret)


@token.command("list")
@with_session
def list_(session: Session) -> None:
    """List the tokens that are in force."""
    tokens = session.db.admin(admin.ListTokens())
    if session.json:
        print_json([{"name": each.name, "role": each.role} for each in tokens])
    else:
        print_table(["name", "role"], [[each.name, each.role] for each in tokens])


@token.command()
@click.argument("name")
@with_session
def revoke(session: Session, name: str) -> None:
    """Revoke a token, and end the connections that use it."""
    ids = {each.name: each.id for each in session.db.admin(admin.ListTokens())}
    if name not in ids:  # Not repeated, in case it is the secret and not its name.
        raise NotFound("no token has that name; `shardkv token list` shows the names")
    session.db.admin(admin.RevokeToken(ids[name]))
    if session.json:
        print_json({"revoked": name})
    else:
        note(f"revoked {name}")
