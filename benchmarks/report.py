"""Tables and a chart, made from a comparison's JSON alone.

python -m benchmarks.report build/bench/comparison.json
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import msgspec

from benchmarks import chart
from benchmarks.results import FAILOVER, Pass, Results
from shardkv_deploy.bench.driver import Measurement

# Reach and aim, as shardkv's figure over etcd's.
TARGETS = {
    "c": (15, 25),
    "a": (3.5, 5),
    "batch-get": (2.5, 4),
    "scan": (1.5, 3),
    "load": (1.2, 2),
    "ordered-load": (1.1, 2),
    "lone-get": (0.25, 0.1),
    "lone-put": (1, 0.6),
    FAILOVER: (0.7, 0.4),
}
_OTHER_TARGETS = {("threads", "a"): (2, 3)}  # By store and workload.
_AIMS_PAST_VALKEY = ("c", "a")
_TITLES = {
    **{letter: f"YCSB {letter.upper()}, {{callers}} callers" for letter in "cabdef"},
    "put": "puts, {callers} callers",
    "batch-get": "get of 100 keys",
    "scan": "scan",
    "load": "bulk load of {count:,} rows",
    "ordered-load": "the same load into a range table",
    "lone-get": "lone get, median",
    "lone-put": "lone put, median",
    FAILOVER: "writes resume after kill -9",
}
_NAMES = {
    "shardkv": "shardkv",
    "threads": "shardkv, blocking client, 16 threads",
    "router": "shardkv, through the router",
    "etcd": "etcd",
    "valkey": "Valkey",
}


@dataclass(frozen=True)
class Contest:
    workload: str
    title: str
    unit: str
    figures: dict[str, list[float]]  # By store, one for each round.

    @property
    def less_is_better(self) -> bool:
        return self.unit in ("ms", "s")

    def ratio(self, store: str, peer: str = "etcd") -> float | None:
        if store in self.figures and peer in self.figures:
            return median(self.figures[store]) / median(self.figures[peer])
        return None

    def cell(self, store: str) -> str:
        if not (figures := self.figures.get(store)):
            return ""
        spread = f" ({number(min(figures))} to {number(max(figures))})" if figures[1:] else ""
        return number(median(figures)) + spread

    def verdicts(self, store: str = "shardkv") -> list[str]:
        is_main = store == "shardkv"
        targets = (
            TARGETS.get(self.workload) if is_main else _OTHER_TARGETS.get((store, self.workload))
        )
        if (ratio := self.ratio(store)) is None or not targets:
            return ["", ""]
        met = [ratio <= each if self.less_is_better else ratio >= each for each in targets]
        goals = [f"{'≤' if self.less_is_better else '≥'} {times(each, 'g')}" for each in targets]
        if (
            is_main
            and self.workload in _AIMS_PAST_VALKEY
            and (other := self.ratio(store, "valkey"))
        ):
            met[1] &= other > 1
            goals[1] += " and past Valkey"
        return [f"{goal}: {'met' if ok else 'missed'}" for goal, ok in zip(goals, met, strict=True)]


def contests(one: Pass) -> Iterator[Contest]:
    for workload, title in _TITLES.items():
        if workload == FAILOVER and one.pauses_s:
            yield Contest(workload, title, "s", one.pauses_s)
        elif runs := _runs_of(one, workload):
            first = runs[min(runs, key=lambda store: store == "threads")][0]  # Those are fewer.
            lone = workload.startswith("lone")
            figures = {
                store: [r.latency_ms.p50 if lone and r.latency_ms else r.per_second for r in each]
                for store, each in runs.items()
            }
            title = title.format(callers=first.callers, count=first.count)
            yield Contest(workload, title, "ms" if lone else f"{first.unit}/s", figures)


def _runs_of(one: Pass, workload: str) -> dict[str, list[Measurement]]:
    runs = {s: [run for run in one.runs.get(s, []) if run.workload == workload] for s in _NAMES}
    return {store: each for store, each in runs.items() if each}


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 99.95 else f"{value:#.3g}"


def times(ratio: float | None, form: str = ".2f") -> str:
    return "" if ratio is None else f"{ratio:{form}}\N{MULTIPLICATION SIGN}"


def line(run: Measurement) -> str:
    took = run.latency_ms
    return (
        f"{run.workload:12} {run.per_second:9,.0f} {run.unit + '/s':6}"
        + (f"  p50 {took.p50:6.2f}  p99 {took.p99:6.2f} ms" if took else "")
        + f"  CPU {number(run.client_cpu_us)} + {number(run.server_cpu_us)} µs"
    )


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


def _figures(one: Pass) -> Iterator[list[str]]:
    for contest in contests(one):
        title = f"{contest.title}, {contest.unit}"
        cells = map(contest.cell, ("shardkv", "etcd", "valkey"))
        yield [title, *cells, times(contest.ratio("shardkv")), *contest.verdicts()]
        for store in ("threads", "router"):
            if cell := contest.cell(store):
                title = _NAMES[store].replace("shardkv", contest.title.partition(",")[0])
                yield [title, cell, "", "", times(contest.ratio(store)), *contest.verdicts(store)]


def _costs(one: Pass) -> Iterator[list[str]]:
    for contest in contests(one):
        for store, runs in _runs_of(one, contest.workload).items():
            took = [run.latency_ms for run in runs if run.latency_ms]
            yield [
                contest.title.partition(", ")[0],
                _NAMES[store],
                number(median(run.client_cpu_us for run in runs)),
                number(median(run.server_cpu_us or 0 for run in runs)),
                number(median(each.p50 for each in took)) if took else "",
                number(median(each.p99 for each in took)) if took else "",
            ]


def _heading(one: Pass) -> str:
    delay = one.sync_delay_ms
    return f"With {delay:g} ms added to every sync" if delay else "On the disk as it is"


def markdown(results: Results) -> str:
    versions = "; ".join(f"{_NAMES[name]} {text}" for name, text in results.versions.items())
    parts = [
        f"`{results.command}`: {results.rows:,} rows of 1 KB, 3 copies. Medians of the rounds, "
        f"with the least and the most.\n{versions}.\n{results.machine}."
    ]
    for one in results.passes:
        heads = ["", "shardkv", "etcd", "Valkey", "Against etcd", "Reach", "Aim"]
        costs = ["", "Store", "Client CPU, µs each", "Servers' CPU, µs each", "p50 ms", "p99 ms"]
        parts += [f"### {_heading(one)}", table(heads, _figures(one)), table(costs, _costs(one))]
        delays = [
            f"{_NAMES[store]} {count:,} by {1e3 * held.seconds / count:.2f} ms"
            for store, held in one.held.items()
            if (count := held.syncs + held.synced_writes)
        ]
        if delays:
            parts.append(f"Syncs delayed, and by how much on average: {'; '.join(delays)}.")
    return "\n\n".join(parts) + "\n"


def svg(results: Results) -> str:
    def panel(contest: Contest) -> chart.Panel:
        bars = [
            chart.Bar(_NAMES[store], median(each), min(each), max(each), number(median(each)))
            for store in ("shardkv", "etcd", "valkey")
            if (each := contest.figures.get(store))
        ]
        better = "less" if contest.less_is_better else "more"
        return chart.Panel(contest.title, f"{contest.unit}, {better} is better", bars)

    versions = ", ".join(f"{_NAMES[n]} {text.split()[0]}" for n, text in results.versions.items())
    sections = {_heading(one): list(map(panel, contests(one))) for one in results.passes}
    notes = [f"{versions}. Bars are medians; lines span the rounds.", str(results.machine)]
    return chart.draw(sections, notes)


def publish(saved: Path) -> None:
    results = msgspec.json.decode(saved.read_bytes(), type=Results)
    saved.with_suffix(".md").write_text(markdown(results), encoding="utf-8")
    saved.with_suffix(".svg").write_text(svg(results), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the .md and .svg beside a comparison.")
    parser.add_argument("json", type=Path)
    publish(parser.parse_args().json)
