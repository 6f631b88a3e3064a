"""`recover`: from lost metadata, and from the loss of a partition's in-sync copies."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from shardkv.internal.commands import operator
from shardkv_cli.session import Session, print_json, with_session, yes_option
from shardkv_cli.terminal import Number, confirm, counted, note, print_fields, print_table
from shardkv_proto.admin import ListCandidates, TrustCopy
from shardkv_proto.cluster.recovery import Candidates

if TYPE_CHECKING:
    from shardkv_router.recovery.rebuilding import Summary

_PATH = click.Path(path_type=Path)


@click.group()
def recover() -> None:
    """Rebuild lost metadata, or go on from a stale copy."""


@recover.command()
@click.option("--nodes", metavar="ADDRS", required=True, help="One or more. They name the rest.")
@click.option("--zookeeper", metavar="HOSTS[/chroot]", help="Write to ZooKeeper.")
@click.option("--zookeeper-ca", type=_PATH, help="As for `shardkv router`.")
@click.option("--zookeeper-credentials", type=_PATH, help="As for `shardkv router`.")
@click.option("--data", type=_PATH, help="Write to a lone router's directory.")
@click.option("--tls", type=_PATH, help="A router's folder, if the cluster is secured.")
@click.option("--insecure", is_flag=True, help="As for `shardkv router`.")
@click.option(
    "--without", metavar="NODE", multiple=True, help="Retire a node whose data is gone for good."
)
@yes_option
def metadata(nodes: str, without: tuple[str, ...], yes: bool, **flags: Any) -> None:
    """Rebuild the metadata from what the nodes hold.

    Stop the routers, and leave the nodes running. It shows what it found, and asks first.
    Then start the routers again.

    \b
    Examples:
      shardkv recover metadata --nodes 10.0.0.5:7410 --zookeeper zk1:2181/shardkv
      shardkv recover metadata --nodes 127.0.0.1:7410 --data ./router --without node3
    """
    if (flags["zookeeper"] is None) == (flags["data"] is None):
        raise click.UsageError("Give either --zookeeper or --data.")
    from shardkv_net.addresses import parse_addresses
    from shardkv_router.daemon import RouterOptions, check_zookeeper, open_store
    from shardkv_router.recovery.metadata import recover as rebuild

    def approve(summary: Summary, store: str) -> None:
        _print_summary(summary, store)
        if not yes:
            confirm("write this metadata")

    # It stands in for a router, but never listens.
    options = RouterOptions(listen="127.0.0.1:0", **flags)
    check_zookeeper(options)
    addresses = parse_addresses(nodes)
    credentials = options.credentials()
    rebuild(lambda: open_store(options), addresses, credentials, without, approve, operator())
    note("the metadata is rebuilt; start the routers, and then run `shardkv status`")


def _print_summary(summary: Summary, store: str) -> None:
    retired = {"to be retired": ", ".join(summary.waived)} if summary.waived else {}
    print_fields(
        {
            "cluster": summary.cluster,
            "store": store,
            "nodes": ", ".join(summary.nodes),
            **retired,
            "tokens": str(summary.tokens),
        }
    )
    print()
    rows = [
        [table.name, Number(table.partitions), ", ".join(map(str, table.lost)) or "none"]
        for table in summary.tables
    ]
    print_table(["table", "partitions", "lost"], rows)
    if any(table.lost for table in summary.tables):
        print("\nA lost partition may have had writes that no complete copy here has.")
        print("It stays unavailable until `shardkv recover partition` names a copy to trust.")


@recover.command()
@click.argument("id", type=click.IntRange(1))
@click.option("--trust", "node", metavar="NODE", help="Go on from the copy on this node.")
@click.option("--empty", is_flag=True, help="Allow a node that has none of the rows.")
@yes_option
@with_session
def partition(session: Session, id: int, node: str | None, empty: bool, yes: bool) -> None:
    """Bring back a partition whose in-sync copies are gone.

    Without --trust it only shows what is left. With it, every write that the copy lacks is lost for
    good, and the other copies are made afresh. So bring an in-sync copy back instead, if you can.

    \b
    Examples:
      shardkv recover partition 17
      shardkv recover partition 17 --trust node3
    """
    found = session.db.admin(ListCandidates(id))
    if not session.json:
        _print_candidates(found)
    elif node is None:
        print_json(msgspec.to_builtins(found))
    if found.put_back:
        note(f"before you trust a copy, {found.put_back}")
    if node is None:
        note(f"to go on from one of these: shardkv recover partition {id} --trust NODE")
        return
    note(_losses(found, node))
    if not yes:
        confirm(f"trust {node}")
    trusted = session.db.admin(TrustCopy(id, node, empty))
    if session.json:
        print_json(msgspec.to_builtins(trusted))
    dropped = counted(trusted.dropped_rows, "damaged row")
    note(f"partition {id} goes on from {node} as partition {trusted.partition}; {dropped} dropped")
    for warning in trusted.warnings:
        note(f"warning: {warning}")


def _print_candidates(found: Candidates) -> None:
    rows = []
    for copy in found.copies:
        figures = ["", "", ""]
        if (remains := copy.remains) and copy.state != "absent":
            reach = f"{remains.status.last_epoch}/{remains.status.last_index}"
            figures = [Number(f"{remains.rows:,}"), Number(f"{remains.damaged_rows:,}"), reach]
        rows.append([copy.node, copy.state, "yes" if copy.in_sync else "no", *figures])
    print_table(["node", "state", "in sync", "sound rows", "damaged rows", "epoch/entry"], rows)


def _losses(found: Candidates, node: str) -> str:
    copy = next((c for c in found.copies if c.node == node and c.remains), None)
    if copy is None or copy.remains is None or copy.state == "absent":
        losses = ["every row of the partition"]
    else:
        losses = ["every write that this copy has missed, deletions included"]
        if copy.state == "copying":
            losses.append("the rows that it had yet to be sent")
        if count := copy.remains.damaged_rows:
            losses.append(counted(count, "damaged row"))
    indexes = ", ".join(found.global_indexes)
    rebuilt = f"; {indexes} will answer nothing until built again" if indexes else ""
    return f"table {found.table} will lose {', and '.join(losses)}{rebuilt}"
