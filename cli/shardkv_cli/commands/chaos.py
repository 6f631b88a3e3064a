"""`chaos`: break a throwaway cluster under load, and check what its clients saw."""

import secrets
import signal
from typing import TYPE_CHECKING

import click
import msgspec

from shardkv_cli.terminal import note, printable

if TYPE_CHECKING:
    from shardkv_deploy.chaos.runner import Event, Report


@click.command()
@click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    metavar="S",
    help="Fixes the schedule of faults.  [default: random]",
)
@click.option(
    "--seconds",
    type=click.IntRange(1, 1800),
    metavar="N",
    default=60,
    show_default=True,
    help="The length of the schedule.",
)
@click.option(
    "--faults",
    metavar="NAME[,...]",
    multiple=True,
    help="Such as kill, freeze, stop, cut, primary, slow or old-directory.  [default: all]",
)
@click.option(
    "--zookeeper", metavar="HOSTS[/chroot]", help="Run two routers, under a temporary path there."
)
@click.option("--nodes", type=click.IntRange(3, 16), metavar="N", default=4, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def chaos(
    seed: int | None,
    seconds: int,
    faults: tuple[str, ...],
    zookeeper: str | None,
    nodes: int,
    as_json: bool,
) -> None:
    """Break a throwaway cluster under load, and check it.

    Kills, freezes, slows and cuts off the processes of a cluster of its own, and damages their
    files, while clients work and partitions split, merge and move. Then checks everything that the
    clients were told. Exits 1 on failure, and keeps the history and logs.

    \b
    Examples:
      shardkv chaos
      shardkv chaos --seed 7 --seconds 30 --faults kill,cut-primary
      shardkv chaos --zookeeper zk1:2181,zk2:2181,zk3:2181
    """
    from shardkv_deploy.chaos.faults import select
    from shardkv_deploy.chaos.runner import run_chaos

    words = [word.strip() for text in faults for word in text.split(",")]
    chosen = select(words, zookeeper=bool(zookeeper))
    seed = secrets.randbelow(1_000_000) if seed is None else seed

    def show(event: "Event") -> None:
        click.echo(f"{event.seconds:7.2f}  {event.text}", err=as_json)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
    note(f"starting {nodes} nodes for {seconds} s of faults, with seed {seed}")
    report = run_chaos(
        seed=seed, seconds=seconds, faults=chosen, nodes=nodes, zookeeper=zookeeper, on_event=show
    )
    if as_json:
        click.echo(msgspec.json.encode(report))
    else:
        _print_verdict(report)
    if not report.ok:
        raise SystemExit(1)


def _print_verdict(report: "Report") -> None:
    click.echo(
        f"\n{'workload':10} {'answered':>9} {'conflict':>9} {'unavailable':>12} {'unknown':>8}"
    )
    for name, calls in report.calls.items():
        failed = f"{calls['conflict']:9,} {calls['unavailable']:12,} {calls['unknown']:8,}"
        click.echo(f"{name:10} {calls['ok']:9,} {failed}")
    click.echo()
    for line in "\n".join(report.problems).splitlines():
        click.echo(printable(line))
    if report.ok:
        click.echo(f"PASSED: nothing wrong after {report.faults} faults, with seed {report.seed}")
    else:
        click.echo(f"FAILED with seed {report.seed}; the history and logs are in {report.evidence}")
