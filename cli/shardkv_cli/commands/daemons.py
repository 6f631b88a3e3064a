"""`router` and `node`: one process each, in the foreground."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from shardkv_cli.session import Decorator, together
from shardkv_proto.errors import Error
from shardkv_proto.limits import REPLICAS_MAX
from shardkv_router.controller import Settings

_DIRECTORY = click.Path(file_okay=False, path_type=Path)


def _with_host(ctx: click.Context, param: click.Parameter, address: str | None) -> str | None:
    """A port with no host is on loopback."""
    port = (address or "").removeprefix(":")
    return f"127.0.0.1:{port}" if port.isdecimal() else address


_daemon_options = together(
    click.option("--advertise", metavar="ADDR", help="Where clients reach it, if not at --listen."),
    click.option(
        "--peer-listen",
        metavar="ADDR",
        callback=_with_host,
        help="For routers and nodes.  [default: a free port on the host of --listen]",
    ),
    click.option(
        "--peer-advertise",
        metavar="ADDR",
        help="Where peers reach it, if not at --peer-listen.",
    ),
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        default="info",
        envvar="SHARDKV_LOG_LEVEL",
        show_default=True,
    ),
)


def _setting(flag: str, name: str, help: str) -> Decorator:
    return click.option(
        flag,
        name,
        type=click.FloatRange(0),
        metavar="SECONDS" if name.endswith("_s") else "N",
        default=getattr(Settings(), name),
        show_default=True,
        help=help,
    )


@contextmanager
def _logging(level: str) -> Iterator[None]:
    layout = "%(asctime)s %(levelname)s %(name)s: %(message)s"
    logging.basicConfig(level=level.upper(), format=layout)
    try:
        yield
    except Error:
        raise
    except Exception:
        logging.getLogger("shardkv").exception("stopping after a fault")
        raise


@click.command()
@click.option(
    "--listen",
    metavar="ADDR",
    default="127.0.0.1:7400",
    show_default=True,
    callback=_with_host,
    help="For clients.",
)
@click.option("--zookeeper", metavar="HOSTS[/chroot]", help="Keep the metadata in ZooKeeper.")
@click.option("--data", type=_DIRECTORY, help="Keep the metadata here, for a lone router.")
@click.option(
    "--default-replicas",
    type=click.IntRange(1, REPLICAS_MAX),
    metavar="N",
    default=3,
    show_default=True,
    help="Copies of a table that is made without --replicas.",
)
@_setting(
    "--dead-after", "dead_after_s", "A node is down so long before a plan replaces its copies."
)
@_setting("--approve-after", "approve_after_s", "Under the auto policy, a proposal waits so long.")
@_setting(
    "--merge-after", "merge_after_s", "Neighbours are small and cold so long before they merge."
)
@_setting("--split-load", "split_load", "Operations a second at which a partition may split.")
@_daemon_options
def router(log_level: str, **options: Any) -> None:
    """Run a router in the foreground.

    Routers serve the partition map and forward requests. One is elected to be the controller.

    \b
    Examples:
      shardkv router --listen 10.0.0.1:7400 --zookeeper zk1:2181,zk2:2181/shardkv
      shardkv router --data ./router
    """
    if (options["zookeeper"] is None) == (options["data"] is None):
        raise click.UsageError("Give either --zookeeper or --data.")
    from shardkv_router.daemon import RouterOptions, run

    settings = Settings(**{field.name: options.pop(field.name) for field in fields(Settings)})
    with _logging(log_level):
        run(RouterOptions(settings=settings, **options))


@click.command()
@click.option("--name", required=True, help="Its name in the cluster.")
@click.option("--data", type=_DIRECTORY, required=True, help="Where it keeps its rows.")
@click.option("--listen", metavar="ADDR", required=True, callback=_with_host, help="For clients.")
@click.option("--routers", metavar="ADDRS", required=True, help="Separated by commas.")
@click.option("--zone", default="", help="Copies of a partition are kept in different zones.")
@_daemon_options
def node(log_level: str, routers: str, **options: Any) -> None:
    """Run a storage node in the foreground.

    \b
    Example:
      shardkv node --name n1 --data /var/lib/shardkv --zone a \\
          --listen 10.0.0.5:7410 --routers 10.0.0.1:7400,10.0.0.2:7400
    """
    from shardkv.internal.transport import parse_addresses
    from shardkv_server.daemon import NodeOptions, run

    with _logging(log_level):
        run(NodeOptions(routers=parse_addresses(routers), **options))
