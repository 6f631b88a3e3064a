"""`security`, which makes certificates in a folder, and `token`, which talks to a cluster."""

import shlex
from pathlib import Path
from typing import Any, get_args

import click

from shardkv import NewToken, TokenInfo
from shardkv_cli.moments import parse_expiry_text
from shardkv_cli.session import Session, print_json, together, with_session
from shardkv_cli.terminal import note, print_table
from shardkv_proto import access

_folder = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
_member_options = together(
    _folder,
    click.argument("members", metavar="MEMBER...", nargs=-1, required=True),
    click.option(
        "--host",
        "hosts",
        multiple=True,
        metavar="HOST",
        help="A name or address that browsers, AWS SDKs or gRPC connect to. Repeatable.",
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
    "--allow",
    "allowed",
    multiple=True,
    metavar="NAME",
    help="A host, '*.DOMAIN' or network that --host may name later. Repeatable.",
)
@click.option(
    "--zookeeper",
    "zookeeper_hosts",
    multiple=True,
    metavar="HOST",
    help="Also make ZooKeeper's certificate and credentials, for this host. Repeatable.",
)
def init(folder: Path, members: list[str], **options: Any) -> None:
    """Make an authority, members' folders and an admin token.

    The authority can vouch only for this machine's loopback, and for what --host and --allow name.
    """
    from shardkv_deploy import authority

    authority.create(folder, members, **options)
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
    if not authority.is_limited(folder):
        cure = shlex.join(["shardkv", "security", "allow", str(folder)])
        note(f"warning: this authority can vouch for any site; `{cure}` limits it")


@security.command()
@_folder
@click.argument("names", metavar="[NAME]...", nargs=-1)
def allow(folder: Path, names: list[str]) -> None:
    """Let the authority vouch for more hosts, and list them all.

    An authority from 0.1.0 can vouch for any site. This limits it to its members' hosts and NAMEs.

    \b
    Example:
      shardkv security allow ./secrets db3.example.com '*.db.example.com' 10.0.0.0/16
    """
    from shardkv_deploy import authority

    print(*authority.allow(folder, names), sep="\n")
    note(f"copy each folder of {folder / 'members'} to its member, and restart them in turn")
    note(f"then give clients {folder / 'ca.pem'}, and replace the old one in browsers")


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
      shardkv token create web --role write --tables 'shop_*' --expires 90d > web.token
      shardkv token revoke web
    """


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(access.Role)), required=True)
@click.option(
    "--tables",
    multiple=True,
    metavar="PATTERN",
    help="Limit it to this table, or to those that match, as in 'shop_*'. Repeatable.",
)
@click.option("--expires", metavar="WHEN", help="After so long, as in 90d, or at an ISO 8601 time.")
@click.option("--aws", is_flag=True, help="Print an access key and secret for the DynamoDB API.")
@with_session
def create(
    session: Session,
    name: str,
    role: access.Role,
    tables: tuple[str, ...],
    expires: str | None,
    aws: bool,
) -> None:
    """Print a new token. The cluster keeps only its hash, so this is the one time it is shown."""
    new = session.db.create_token(
        name, role, tables=tables or None, expires=parse_expiry_text(expires), aws=aws
    )
    shown = {"token": new.token}
    if aws:
        shown = {
            "aws_access_key_id": new.aws_access_key_id,
            "aws_secret_access_key": new.aws_secret_access_key,
        }
    if session.json:
        print_json(_described(new) | shown)
    elif aws:
        print(*(f"{key.upper()}={value}" for key, value in shown.items()), sep="\n")
    else:
        print(new.token)


@token.command("list")
@with_session
def list_(session: Session) -> None:
    """List the tokens, with their tables and expiry."""
    tokens = session.db.tokens()
    if session.json:
        print_json([_described(each) | {"expired": each.expired} for each in tokens])
    else:
        rows = [[t.name, t.role, " ".join(t.tables) or "(all)", _expiry(t)] for t in tokens]
        print_table(["name", "role", "tables", "expires"], rows)


@token.command()
@click.argument("name")
@with_session
def revoke(session: Session, name: str) -> None:
    """Revoke a token, and end the connections that use it."""
    session.db.revoke_token(name)
    if session.json:
        print_json({"revoked": name})
    else:
        note(f"revoked {name}")


def _described(token: NewToken | TokenInfo) -> dict[str, object]:
    return {
        "name": token.name,
        "role": token.role,
        "tables": list(token.tables),
        "expires": token.expires and token.expires.isoformat(timespec="seconds"),
    }


def _expiry(token: TokenInfo) -> str:
    if token.expires is None:
        return "never"
    return f"{token.expires:%Y-%m-%d %H:%M:%S} UTC{' (expired)' * token.expired}"
