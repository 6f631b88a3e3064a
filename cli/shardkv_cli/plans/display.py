"""A plan on a terminal."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime

from shardkv_cli.terminal import Number, counted, print_fields, print_table, styled
from shardkv_cli.units import format_size
from shardkv_proto.cluster.plans import (
    Forecast,
    MoveInfo,
    NodeForecast,
    PlanInfo,
    Share,
)

_COLOURS = {"done": "green", "failed": "red", "stale": "yellow", "paused": "yellow"}
_BAR_CELLS = 12


def print_plan(plan: PlanInfo, *, every_move: bool = True) -> None:
    heading = f"Plan {plan.id} ({plan.state}): {plan.reason}"
    print(styled(heading, bold=True, fg=_COLOURS.get(plan.state)), end="\n\n")
    if plan.table:
        print(f"Each node's share of {plan.table} alone:")
    _print_nodes(plan.forecast.nodes)
    if plan.moves:
        print()
        if every_move:
            _print_moves(plan)
        else:
            _print_routes(plan.moves)
    print()
    print_fields({name: value for name, value in _facts(plan).items() if value})


def print_plans(plans: Sequence[PlanInfo]) -> None:
    rows = [
        [
            Number(plan.id),
            plan.state,
            Number(f"{plan.progress.moves_done:,}/{len(plan.moves):,}"),
            Number(format_size(plan.forecast.moved_bytes)),
            _signed(plan.approved_by, plan.approved_at),
            plan.reason,
        ]
        for plan in plans
    ]
    print_table(["plan", "state", "moves", "copies", "approved", "reason"], rows)


def progress_line(plan: PlanInfo) -> str:
    progress = plan.progress
    parts = [
        f"{progress.moves_done:,} of {counted(len(plan.moves), 'move')}",
        f"{format_size(progress.copied_bytes)} of {format_size(plan.forecast.moved_bytes)}",
    ]
    if progress.bytes_per_s:
        parts.append(f"{format_size(int(progress.bytes_per_s))}/s")
    if progress.seconds_left is not None:
        parts.append(f"{_duration(progress.seconds_left)} left")
    return ", ".join(parts)


def _print_nodes(nodes: Sequence[NodeForecast]) -> None:
    def change(show: Callable[[Share], str]) -> list[str]:
        """The arrows line up, and what stays the same has none."""
        pairs = [(show(node.before), show(node.after)) for node in nodes]
        width = max((len(after) for _, after in pairs), default=0)
        return [Number(f"{a} → {b:>{width}}" if a != b else b) for a, b in pairs]

    fullest = max((node.after.bytes for node in nodes), default=0)
    columns = {
        "node": [node.name for node in nodes],
        "zone": [node.zone for node in nodes],
        "host": [node.host for node in nodes] if len({node.host for node in nodes}) > 1 else [],
        "copies": change(lambda share: f"{share.replicas:,}"),
        "primaries": change(lambda share: f"{share.primaries:,}"),
        "ops/s": change(lambda share: f"{share.load:,.0f}"),
        "data": change(lambda share: format_size(share.bytes)),
        "": ["█" * round(_BAR_CELLS * node.after.bytes / (fullest or 1)) for node in nodes],
    }
    shown = {heading: cells for heading, cells in columns.items() if any(cells)}
    print_table(list(shown), list(zip(*shown.values(), strict=True)))


def _print_moves(plan: PlanInfo) -> None:
    def state(move: MoveInfo) -> str:
        if move.blocked:
            return f"blocked: {move.blocked}"
        is_measured = move.state == "copying" and move.bytes
        return f"copying, {move.copied_bytes / move.bytes:.0%}" if is_measured else move.state

    headings = ["table", "partition", "from", "to", "size", *["state"] * bool(plan.approved_at)]
    rows = [
        [m.table, Number(m.partition), *_ends(m), Number(format_size(m.bytes)), state(m)]
        for m in plan.moves
    ]
    print_table(headings, [row[: len(headings)] for row in rows])


def _print_routes(moves: Sequence[MoveInfo]) -> None:
    count, size = Counter(map(_ends, moves)), Counter[tuple[str, str]]()
    for move in moves:
        size[_ends(move)] += move.bytes
    rows = [[*ends, Number(count[ends]), Number(format_size(size[ends]))] for ends in sorted(count)]
    print_table(["from", "to", "moves", "size"], rows)


def _ends(move: MoveInfo) -> tuple[str, str]:
    return move.source or "(new copy)", move.target or "(dropped)"


def _facts(plan: PlanInfo) -> dict[str, str]:
    forecast, progress = plan.forecast, plan.progress
    rate = f"{format_size(plan.rate)}/s"
    is_under_way = plan.state in ("running", "paused")
    never_ran = plan.ended_at and not plan.approved_at
    is_estimated = plan.state == "proposed" and plan.moves
    moves = _shares(forecast) if forecast.moved_bytes else ""
    if plan.table:
        moves = f"{format_size(forecast.moved_bytes)}: the whole table, in all its copies"
    return {
        "result": "it never ran, and nothing has moved" if never_ran else "",
        "work": plan.work or "none: the cluster is balanced",
        "moves": "" if never_ran else moves,
        "takes": f"{_duration(progress.seconds_left or 0)} at {rate}" if is_estimated else "",
        "progress": f"{progress_line(plan)}; limited to {rate}" if is_under_way else "",
        "blocked": "; ".join(progress.blocked),
        "proposed": _signed(plan.proposed_by, plan.proposed_at),
        "approved": _signed(plan.approved_by, plan.approved_at),
        "ended": _signed("", plan.ended_at),
        "because": plan.outcome,
    }


def _shares(forecast: Forecast) -> str:
    total = max(forecast.total_bytes, 1)
    modulo = f"; hash mod N: {forecast.modulo_share:.0%}" if forecast.modulo_share else ""
    return (
        f"{format_size(forecast.moved_bytes)}, {forecast.moved_bytes / total:.1%} of the data "
        f"(least possible: {forecast.least_bytes / total:.1%}{modulo})"
    )


def _signed(who: str | None, at: datetime | None) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC{f' by {who}' if who else ''}" if at else ""


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(seconds, 1):.0f} s"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"
