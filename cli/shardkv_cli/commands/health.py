"""`status` and `verify`."""

import time

import click
import msgspec

from shardkv_cli.commands.indexes import print_indexes
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import Number, counted, print_table, printable, styled
from shardkv_cli.units import format_size
from shardkv_proto.admin import ClusterStatus, Problem
from shardkv_proto.errors import Error, Unavailable

WAIT_SECONDS = 60
_POLL_SECONDS = 0.1
_IDS_SHOWN_MAX = 8


@click.command()
@click.option(
    "--wait-healthy",
    is_flag=True,
    help=f"Wait for health, up to --timeout or else {WAIT_SECONDS} s; exit with 5 without it.",
)
@with_session
def status(session: Session, wait_healthy: bool) -> None:
    """Say whether the cluster is healthy, and if not, why.

    Healthy means that every partition serves, with all its copies in sync.

    \b
    Examples:
      shardkv status
      shardkv status --wait-healthy --timeout 300
    """
    seconds = session.timeout or WAIT_SECONDS
    found = _wait_healthy(session, seconds) if wait_healthy else session.db.status()
    if session.json:
        print_json(msgspec.to_builtins(found))
    else:
        _print_status(found)
    if wait_healthy and not found.healthy:
        raise Unavailable(f"the cluster is still not healthy after {seconds:g} s")


def _wait_healthy(session: Session, seconds: float) -> ClusterStatus:
    """The first healthy status, or else the one at the deadline."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            found = session.db.status()
            if found.healthy or time.monotonic() > deadline:
                return found
        except Unavailable:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _print_status(found: ClusterStatus) -> None:
    outage = any(problem.unavailable for problem in found.problems)
    colour = "green" if found.healthy else "red" if outage else "yellow"
    print(styled(found.verdict, fg=colour, bold=True))
    by_cause: dict[tuple[str, str], list[Problem]] = {}
    for problem in found.problems:
        by_cause.setdefault((problem.cause, problem.advice), []).append(problem)
    for (cause, advice), problems in by_cause.items():
        print(f"\n{printable(cause)}")
        for problem in problems:
            if problem.table is not None:
                state = "unavailable" if problem.unavailable else "short of copies"
                count = counted(len(problem.partitions), "partition")
                print(printable(f"  {problem.table}: {count} {state} ({_ids(problem.partitions)})"))
        print(f"  what to do: {printable(advice)}")
    for plan in found.plans:
        state = "awaits approval" if plan.state == "proposed" else f"is {plan.state}"
        work = f"{counted(plan.moves, 'move')}, {format_size(plan.bytes)}"
        print(f"\nplan {plan.id} {state}: {printable(plan.reason)} ({work})")
        print(f"  see it with: shardkv rebalance show {plan.id}")
    print()
    nodes = [
        {
            "node": node.name,
            "address": node.address,
            **({"zone": node.zone} if any(other.zone for other in found.nodes) else {}),
            "state": node.state,
            "copies": Number(node.replicas),
            "primaries": Number(node.primaries),
            "data": Number(format_size(node.bytes)),
            "version": node.version,
            "safe to stop": "yes" if node.safe_to_stop else "no",
        }
        for node in found.nodes
    ]
    if nodes:
        print_table(list(nodes[0]), [list(node.values()) for node in nodes])
        print()
    if found.indexes:
        print_indexes(found.indexes)
        print()
    print_table(
        ["router", "role", "version"],
        [
            [r.address, "controller" if r.controller else "standby", r.version]
            for r in found.routers
        ],
    )
    print(f"\nmetadata: {printable(found.metadata)}")


def _ids(partitions: list[int]) -> str:
    more = ["..."] if len(partitions) > _IDS_SHOWN_MAX else []
    return ", ".join([*map(str, partitions[:_IDS_SHOWN_MAX]), *more])


@click.command()
@click.argument("name", metavar="[TABLE]", required=False)
@with_session
def verify(session: Session, name: str | None) -> None:
    """Compare every copy of a table, or of all, by checksum.

    It is safe under live writes. Exits with 1 if anything is amiss.

    \b
    Example:
      shardkv verify flights
    """
    result = session.db.verify(name)
    if session.json:
        print_json(msgspec.to_builtins(result))
    elif result.ok:
        print(
            f"ok: {counted(result.rows, 'row')} in {counted(result.partitions, 'partition')}, "
            f"alike in all {counted(result.copies, 'copy', 'copies')}"
        )
    else:
        alike: dict[tuple[str, str, str], list[int]] = {}
        for finding in result.findings:
            ids = alike.setdefault((finding.table or "", finding.node, finding.problem), [])
            ids += [] if finding.partition is None else [finding.partition]
        rows = [[*what, _ids(ids)] for what, ids in alike.items()]
        print_table(["table", "node", "problem", "partitions"], rows)
    if not result.ok:
        raise Error(f"verification found {counted(len(result.findings), 'problem')}")
