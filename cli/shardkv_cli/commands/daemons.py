"""`router` and `node`: one process each, in the foreground."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from shardkv_cli.session import Decorator, together
from shardkv_cli.terminal import note
from shardkv_gateway.logs import daemon_log
from shardkv_proto.limits import REPLICAS_MAX
from shardkv_router.controller import Settings

_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)


def _option(flag: str, *names: str, **settings: Any) -> Decorator:
    """Every flag has a variable: --peer-listen has SHARDKV_PEER_LISTEN."""
    variable = f"SHARDKV_{flag.removeprefix('--').replace('-', '_').upper()}"
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


def _with_host(ctx: click.Context, param: click.Parameter, address: str | None) -> str | None:
    """A port with no host is on loopback."""
    port = (address or "").removeprefix(":")
    return f"127.0.0.1:{port}" if port.isdecimal() else address


_daemon_options = together(
    _option("--advertise", metavar="ADDR", help="Where clients reach it, if not at --listen."),
    _option(
        "--peer-listen",
        metavar="ADDR",
        callback=_with_host,
        help="For routers and nodes.  [default: a free port on the host of --listen]",
    ),
    _option(
        "--peer-advertise",
        metavar="ADDR",
        help="Where peers reach it, if not at --peer-listen.",
    ),
    _option(
        "--http",
        metavar="ADDR",
        callback=_with_host,
        help="Serve /metrics there, and on a router the dashboard.",
    ),
    _option("--http-advertise", metavar="ADDR", help="Another name that --http answers to."),
    _option(
        "--tls",
        type=_DIRECTORY,
        help="Its folder from `shardkv security`. Turns on TLS and tokens.",
    ),
    _option("--insecure", is_flag=True, help="Allow unprotected connections beyond loopback."),
    _option(
        "--log-level",
        type=click.Choice(["info", "warning", "error"]),
        default="info",
        show_default=True,
    ),
)


def _setting(flag: str, name: str, help: str) -> Decorator:
    return _option(
        flag,
        name,
        type=click.FloatRange(0),
        metavar="SECONDS" if name.endswith("_s") else "N",
        default=getattr(Settings(), name),
        show_default=True,
        help=help,
    )


@click.command()
@_option(
    "--listen",
    metavar="ADDR",
    default="127.0.0.1:7400",
    show_default=True,
    callback=_with_host,
    help="For clients.",
)
@_option("--zookeeper", metavar="HOSTS[/chroot]", help="Keep the metadata in ZooKeeper.")
@_option("--zookeeper-ca", type=_FILE, help="Use TLS to ZooKeeper, and trust this authority.")
@_option(
    "--zookeeper-credentials",
    type=_FILE,
    help="Holds USER:PASSWORD, which alone may then use the cluster's znodes.",
)
@_option("--data", type=_DIRECTORY, help="Keep the metadata here, for a lone router.")
@_option("--dynamodb", metavar="ADDR", callback=_with_host, help="Serve the DynamoDB API there.")
@_option("--dynamodb-advertise", metavar="ADDR", help="Another name that --dynamodb answers to.")
@_option(
    "--default-replicas",
    type=click.IntRange(1, REPLICAS_MAX),
    metavar="N",
    default=3,
    show_default=True,
    help="Copies of a table that is made without --replicas.",
)
@_option(
    "--start-command",
    metavar="TEXT",
    default="",
    help="What `status` says to run for a node that is down. {node} and {host} are filled in.",
)
@_setting(
    "--dead-after",
    "dead_after_s",
    "How long a node may be down before a plan to replace its copies is proposed.",
)
@_setting(
    "--approve-after",
    "approve_after_s",
    "How long a proposed plan waits before the auto policy approves it.",
)
@_setting(
    "--merge-after",
    "merge_after_s",
    "How long neighbouring partitions must be small and quiet before they merge.",
)
@_setting("--split-load", "split_load", "Operations a second at which a partition may split.")
@_daemon_options
def router(log_level: str, **options: Any) -> None:
    """Run a router in the foreground.

    Routers serve the partition map and forward requests. One is elected to be the controller.

    \b
    Examples:
      shardkv router --listen 10.0.0.1:7400 --tls /etc/shardkv/member \\
          --zookeeper zk1:2281,zk2:2281/shardkv --zookeeper-ca /etc/shardkv/zk/ca.pem \\
          --zookeeper-credentials /etc/shardkv/zk/credentials
      shardkv router --data ./router
    """
    if (options["zookeeper"] is None) == (options["data"] is None):
        raise click.UsageError("Give either --zookeeper or --data.")
    _configure_grpc()
    from shardkv_router.daemon import RouterOptions, run

    settings = Settings(**{field.name: options.pop(field.name) for field in fields(Settings)})
    with daemon_log(log_level):
        run(RouterOptions(settings=settings, **options))


@click.command()
@_option("--name", required=True, help="Its name in the cluster.")
@_option("--data", type=_DIRECTORY, required=True, help="Where it keeps its rows.")
@_option("--listen", metavar="ADDR", required=True, callback=_with_host, help="For clients.")
@_option("--routers", metavar="ADDRS", required=True, help="Separated by commas.")
@_option("--zone", default="", help="Copies of a partition are kept in different zones.")
@_option("--host-id", default="", metavar="ID", help="Names its machine.  [default: the kernel's]")
@_daemon_options
def node(log_level: str, routers: str, **options: Any) -> None:
    """Run a storage node in the foreground.

    \b
    Example:
      shardkv node --name n1 --data /var/lib/shardkv --zone a --tls /etc/shardkv/member \\
          --listen 10.0.0.5:7410 --routers 10.0.0.1:7400,10.0.0.2:7400
    """
    _configure_grpc()
    from shardkv_net.addresses import parse_addresses
    from shardkv_server.daemon import NodeOptions, run
    from shardkv_server.disk.retirement import Retired

    try:
        with daemon_log(log_level):
            run(NodeOptions(routers=parse_addresses(routers), **options))
    except Retired as farewell:  # With status 0, or a supervisor would start it again for ever.
        note(str(farewell))


def _configure_grpc() -> None:
    """It takes these settings only from the environment, and only before it is imported."""
    # Otherwise it writes a plain line into the JSON log whenever a caller's handshake fails.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A daemon forks only to run another program, and these handlers can abort it in between.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
