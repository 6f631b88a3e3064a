"""`up`, `down` and `local`: a cluster on this machine."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shardkv_cli.commands.security import client_exports
from shardkv_cli.session import json_option, print_json, together
from shardkv_cli.terminal import Number, counted, note, print_fields, print_table

if TYPE_CHECKING:
    from shardkv_deploy.local import LocalCluster, PortKind

DEFAULT_DIRECTORY = ".shardkv"
DEFAULT_ADDRESS = "127.0.0.1:7400"
DYNAMODB_PORT = 8000
_PINNED: dict[PortKind, str] = {
    "http": "the first router's dashboard.  [default: 7480, or a free one]",
    "dynamodb": "the first router's DynamoDB API.  [default: 8000, or a free one]",
    "node": "the first node.  [default: a free one]",
    "peer": "the first of the ports on which routers and nodes reach each other.",
}


def _open(ctx: click.Context, param: click.Parameter, directory: Path) -> LocalCluster:
    from shardkv_deploy.local import LocalCluster

    cluster = LocalCluster(directory)
    ctx.call_on_close(cluster.ports.release)
    return cluster


def _process_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    local = ctx.params.get("local")
    members = local.state.members if local and local.exists else []
    return [member.name for member in members if member.name.startswith(begun)]


dir_option = click.option(
    "--dir",
    "local",
    type=click.Path(file_okay=False, path_type=Path),
    default=DEFAULT_DIRECTORY,
    envvar="SHARDKV_DIR",
    callback=_open,
    help=f"For the data and logs.  [default: $SHARDKV_DIR, or ./{DEFAULT_DIRECTORY}]",
)
process_options = together(
    click.argument("name", shell_complete=_process_names), dir_option, json_option
)
up_options = together(
    dir_option,
    click.option(
        "--port",
        type=click.IntRange(0, 65500),
        metavar="PORT",
        help="Of the first router; 0 picks a free one.  [default: 7400]",
    ),
    *(
        click.option(
            f"--{kind}-port", type=click.IntRange(0, 65535), metavar="PORT", help=f"Pin {of}"
        )
        for kind, of in _PINNED.items()
    ),
    click.option("--nodes", type=click.IntRange(1, 64), metavar="N", help="[default: 3]"),
    click.option(
        "--routers",
        type=click.IntRange(1, 9),
        metavar="N",
        help="[default: 1; more need ZooKeeper]",
    ),
    click.option(
        "--zookeeper",
        metavar="HOSTS[/chroot]",
        help="Keep the metadata there, not in a local file.",
    ),
)


@click.command()
@up_options
@click.option("--secure", is_flag=True, help="Make a new cluster with TLS and tokens.")
@json_option
def up(local: LocalCluster, json: bool, **options: Any) -> None:
    """Start a cluster on this machine, and wait until it is ready.

    A cluster that exists keeps its data and options, and whatever is not running is started.

    Each port option gives the first of a run of ports, one for each process. If a pinned port is
    taken, nothing starts. 0 unpins it.

    \b
    Examples:
      shardkv up
      shardkv up --dir /tmp/second --port 7500 --nodes 5
      shardkv up --http-port 7480 --dynamodb-port 8000 --node-port 7411 --peer-port 7500
      shardkv up --routers 2 --zookeeper 127.0.0.1:2181/shardkv
    """
    bring_up(local, json=json, **options)
    if not json and (address := local.address).split(",")[0] != DEFAULT_ADDRESS:
        note(f"to use it: export SHARDKV_CLUSTER={address}")
    if not json and local.state.secure:
        note(f"to be let in: {client_exports(local.secrets)}")


def bring_up(local: LocalCluster, *, json: bool = False, **options: Any) -> None:
    given = {kind: options.pop(f"{kind}_port") for kind in _PINNED}
    pinned = {kind: port for kind, port in given.items() if port is not None}
    status = local.up(dashboards=True, dynamodb_port=DYNAMODB_PORT, pinned=pinned, **options)
    local.warm_dynamodb()
    state = local.state
    if state.default_replicas < 3:
        nodes = counted(state.default_replicas, "node")
        copies = counted(state.default_replicas, "copy", "copies")
        note(
            f"warning: made with {nodes}, this cluster keeps {copies} of a table by default, not 3"
        )
    facts = {"cluster": state.address, "metadata": status.metadata, "dir": str(local.directory)}
    facts |= {"dashboard": state.dashboard} if state.dashboard else {}
    facts |= {"dynamodb": state.dynamodb}
    if json:
        print_json(facts | {"processes": _processes(local)})
    else:
        running = [member.role for member in state.members if member.pid]
        sizes = (counted(running.count(role), role) for role in ("router", "node"))
        print_fields({"ready": ", ".join(sizes), **facts})


@click.command()
@dir_option
@json_option
def down(local: LocalCluster, json: bool) -> None:
    """Stop the local cluster. Its data stays for the next `up`."""
    stopped = local.down() if local.exists else []
    if json:
        print_json({"stopped": stopped})
    elif stopped:
        note(f"stopped {', '.join(stopped)}; the data stays in {local.directory}")
    else:
        note(f"nothing is running from {local.directory}")


@click.group()
def local() -> None:
    """List, add, kill and start the local cluster's processes.

    \b
    Example:
      shardkv local kill node2
      shardkv status
      shardkv local start node2
    """


@local.command()
@dir_option
@json_option
def ps(local: LocalCluster, json: bool) -> None:
    """List the processes."""
    processes = _processes(local)
    if json:
        print_json(processes)
    else:
        rows = [
            [p["name"], p["state"], Number(p["pid"] or ""), p["address"], p["log"]]
            for p in processes
        ]
        print_table(["name", "state", "pid", "address", "log"], rows)


@local.command()
@click.option("--zone", default="", help="The new node's zone.")
@dir_option
@json_option
def add(local: LocalCluster, zone: str, json: bool) -> None:
    """Start one more node."""
    _report(local, local.add(zone), "has joined", json)


@local.command()
@process_options
def kill(local: LocalCluster, name: str, json: bool) -> None:
    """End a process at once, as a crash would."""
    outcome = "was killed" if local.pid(name) else "was not running"
    local.kill(name)
    _report(local, name, outcome, json)


@local.command()
@process_options
def stop(local: LocalCluster, name: str, json: bool) -> None:
    """End a process cleanly. A node hands its primaries over first."""
    outcome = "has stopped" if local.pid(name) else "was not running"
    local.stop(name)
    _report(local, name, outcome, json)


@local.command()
@process_options
def start(local: LocalCluster, name: str, json: bool) -> None:
    """Start a process again, with its data."""
    outcome = "was running already" if local.pid(name) else "has started"
    local.start(name)
    if local.is_retired(name):
        outcome = "has been retired, and stays stopped; `shardkv local add` starts a new node"
    _report(local, name, outcome, json)


def _report(local: LocalCluster, name: str, outcome: str, json: bool) -> None:
    if json:
        print_json(next(process for process in _processes(local) if process["name"] == name))
    else:
        print(name, outcome)


def _state(local: LocalCluster, name: str, pid: int | None) -> str:
    return "running" if pid else "retired" if local.is_retired(name) else "stopped"


def _processes(local: LocalCluster) -> list[dict[str, Any]]:
    return [
        {
            "name": member.name,
            "role": member.role,
            "state": _state(local, member.name, pid := member.pid),
            "pid": pid,
            "address": member.address,
            "data": str(local.data_dir(member.name)),
            "log": str(local.log_path(member.name)),
        }
        for member in local.state.members
    ]
