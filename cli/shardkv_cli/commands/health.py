"""`status` and `verify`."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import TypeVar

import click
import msgspec

from shardkv_cli.commands.indexes import print_indexes
from shardkv_cli.completion import table_names
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import Number, counted, is_terminal, print_table, printable, styled
from shardkv_cli.units import format_size
from shardkv_proto.admin import ClusterStatus, Problem, Verification
from shardkv_proto.errors import Error, Unavailable

T = TypeVar("T")

WAIT_SECONDS = 60
_POLL_SECONDS = 0.1
_WATCH_SECONDS = 1
_IDS_SHOWN_MAX = 8


@click.command()
@click.option(
    "--wait-healthy",
    is_flag=True,
    help=f"Wait for health, up to --timeout or else {WAIT_SECONDS} s; exit with 5 without it.",
)
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@with_session
def status(session: Session, wait_healthy: bool, watch: bool) -> None:
    """Say whether the cluster is healthy, and if not, why.

    Healthy means that every partition serves, with all its copies in sync, and that enough
    nodes are up for a new table.

    \b
    Examples:
      shardkv status
      shardkv status --watch
      shardkv status --wait-healthy --timeout 300
    """
    if watch:
        if wait_healthy:
            raise click.UsageError("Give --watch or --wait-healthy, not both.")
        with suppress(KeyboardInterrupt):
            (_watch_in_place if is_terminal() and not session.json else _watch_in_turn)(session)
        return
    seconds = session.timeout or WAIT_SECONDS
    found = _wait_healthy(session, seconds) if wait_healthy else session.db.status()
    if session.json:
        print_json(msgspec.to_builtins(found))
    else:
        _print_findings(found)
        _print_members(found)
    if wait_healthy and not found.healthy:
        raise Unavailable(f"the cluster is still not healthy after {seconds:g} s")


def _wait_healthy(session: Session, seconds: float) -> ClusterStatus:
    """The first healthy status, or else the one at the deadline."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            found = session.db.status()
            if (found.healthy and not found.handovers) or time.monotonic() > deadline:
                return found
        except Unavailable:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _watch_in_place(session: Session) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(screen=True, auto_refresh=False, redirect_stdout=False) as screen:
        while True:
            found = _look(session)
            width, height = screen.console.size
            # Sentences are wrapped, but a table's rows are cut, which keeps its columns in line.
            lines = [*Text.from_ansi(_drawn(_print_look, found)).wrap(screen.console, width)]
            if isinstance(found, ClusterStatus):
                lines += Text.from_ansi(_drawn(_print_members, found)).split()
            if len(lines) > height:
                hidden = len(lines) - height + 1
                lines[-hidden:] = [Text(f"… {hidden} more lines need a taller window")]
            screen.update(Text("\n", no_wrap=True, overflow="ellipsis").join(lines), refresh=True)
            time.sleep(_WATCH_SECONDS)


def _watch_in_turn(session: Session) -> None:
    while True:
        found = _look(session)
        if not session.json:
            _print_look(found)
            if isinstance(found, ClusterStatus):
                _print_members(found)
        elif isinstance(found, ClusterStatus):
            print_json(msgspec.to_builtins(found))
        else:
            print_json({"healthy": False, "verdict": found})
        print(end="" if session.json else "\n", flush=True)
        time.sleep(_WATCH_SECONDS)


def _look(session: Session) -> ClusterStatus | str:
    """The status, or why there is none, since a watch outlasts an outage."""
    try:
        return session.db.status()
    except Unavailable as error:
        return f"no answer: {error}"


class _Frame(io.StringIO):
    """Text that is bound for a terminal, and so keeps its colours."""

    def isatty(self) -> bool:
        return True


def _drawn(printer: Callable[[T], None], found: T) -> str:
    with redirect_stdout(_Frame()) as frame, redirect_stderr(frame):
        printer(found)
    return frame.getvalue().removesuffix("\n")


def _print_look(found: ClusterStatus | str) -> None:
    print(time.strftime("%X"), end=" ")
    if isinstance(found, ClusterStatus):
        _print_findings(found)
    else:
        print(styled(found, fg="red", bold=True))


def _print_findings(found: ClusterStatus) -> None:
    outage = any(problem.unavailable for problem in found.problems)
    colour = "green" if found.healthy else "red" if outage else "yellow"
    print(styled(found.verdict, fg=colour, bold=True))
    by_cause: dict[tuple[str, str, str], list[Problem]] = {}
    for problem in found.problems:
        by_cause.setdefault((problem.cause, problem.impact, problem.advice), []).append(problem)
    for (cause, impact, advice), problems in by_cause.items():
        print(f"\n{printable(cause)}")
        for problem in problems:
            if problem.table is not None:
                state = "unavailable" if problem.unavailable else "short of copies"
                count = counted(len(problem.partitions), "partition")
                print(printable(f"  {problem.table}: {count} {state} ({_ids(problem.partitions)})"))
        if impact:
            print(f"  what it means: {impact}")
        print(f"  what to do: {printable(advice)}")
    for plan in found.plans:
        state = "awaits approval" if plan.state == "proposed" else f"is {plan.state}"
        work = f"{counted(plan.moves, 'move')}, {format_size(plan.bytes)}"
        print(f"\nplan {plan.id} {state}: {printable(plan.reason)} ({work})")
        print(f"  see it with: shardkv rebalance show {plan.id}")
    for suggestion in found.suggestions:
        print(f"\n{printable(suggestion.reason)}\n  to do so: {printable(suggestion.command)}")
    for node in found.nodes:
        if node.compacting is not None:
            print(f"\n{printable(node.name)} is compacting its data file: {node.compacting:.0%}")


def _print_members(found: ClusterStatus) -> None:
    print()
    nodes = [
        {
            "node": node.name,
            "address": node.address,
            **({"zone": node.zone} if any(other.zone for other in found.nodes) else {}),
            **({"host": node.host} if len({other.host for other in found.nodes}) > 1 else {}),
            "state": "slow" if node.slow and node.state == "up" else node.state,
            "copies": Number(f"{node.replicas:,}"),
            "primaries": Number(f"{node.primaries:,}"),
            "data": Number(format_size(node.bytes) if node.used_bytes else "?"),
            "history": Number(format_size(node.history_bytes) if node.used_bytes else "?"),
            "on disk": Number(format_size(node.file_bytes) if node.used_bytes else "?"),
            "scrubbed": _ago(node.scrubbed_s_ago) if node.used_bytes else "?",
            "version": node.version,
            "safe to stop": "yes" if node.safe_to_stop else "no",
        }
        for node in found.nodes
    ]
    if nodes:
        print_table(list(nodes[0]), [list(node.values()) for node in nodes])
        print()
    if found.indexes:
        print_indexes(found.indexes, columns=False)
        print()
    print_table(
        ["router", "role", "version", "dashboard", "dynamodb"],
        [
            [r.address, "controller" if r.controller else "standby", r.version]
            + [url or "-" for url in (r.dashboard, r.dynamodb)]
            for r in found.routers
        ],
    )
    commits = counted(sum(node.commits for node in found.nodes), "commit")
    conflicts = counted(sum(node.conflicts for node in found.nodes), "conflict")
    locks = counted(sum(node.locks for node in found.nodes), "row")
    print(f"\ntransactions: {commits} and {conflicts} since the nodes started, {locks} locked now")
    print(f"metadata: {printable(found.metadata)}")


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "not yet"
    return f"{seconds:.0f} s ago" if seconds < 120 else f"{seconds / 60:,.0f} min ago"


def _ids(partitions: list[int]) -> str:
    more = ["..."] if len(partitions) > _IDS_SHOWN_MAX else []
    return ", ".join([*map(str, partitions[:_IDS_SHOWN_MAX]), *more])


@click.command()
@click.argument("name", metavar="[TABLE]", required=False, shell_complete=table_names)
@click.option(
    "--repair",
    is_flag=True,
    help="Wait until wrong copies are replaced. Of a table's only two, keep the primary's.",
)
@with_session
def verify(session: Session, name: str | None, repair: bool) -> None:
    """Check every copy of a table, or of all, for damage.

    Nodes do this by themselves all the time, and a copy that is known to be wrong is replaced
    whoever finds it. It is safe under live writes. Exits with 1 if anything is amiss, or with
    --repair if anything still is.

    \b
    Examples:
      shardkv verify flights
      shardkv verify --repair
    """
    result = session.db.verify(name, repair=repair)
    # With a node away, the cluster would never be healthy, and so there is no telling when.
    if repair and not result.ok and all(node.state == "up" for node in session.db.status().nodes):
        if not session.json:
            _print_verification(result)
            print("waiting for those copies to be replaced")
        _wait_healthy(session, session.timeout or WAIT_SECONDS)
        result = session.db.verify(name)
    if session.json:
        print_json(msgspec.to_builtins(result))
    else:
        _print_verification(result)
    if not result.ok:
        raise Error(f"verification found {counted(len(result.findings), 'problem')}")


def _print_verification(result: Verification) -> None:
    if result.ok:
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
