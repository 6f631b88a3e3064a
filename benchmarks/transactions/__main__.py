import argparse
from pathlib import Path

import msgspec

from benchmarks import command
from benchmarks.growth.findings import Finding, cells
from benchmarks.report import table
from benchmarks.results import Machine
from benchmarks.transactions import puts, transfers
from benchmarks.transactions.banks import STORES
from benchmarks.transactions.measuring import HEADS, figures

PARTS = {"transfers": transfers, "puts": puts}


async def measure(options: argparse.Namespace) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    machine, versions = Machine.here(), dict[str, str]()
    runs, findings = transfers.Runs(), list[Finding]()
    for part in map(PARTS.__getitem__, options.parts):
        runs |= (own := await part.run(options, versions))
        findings += part.verdicts(own)
    named = {", ".join(names): [run._asdict() for run in each] for names, each in runs.items()}
    record = {"machine": machine, "versions": versions, "runs": named, "findings": findings}
    saved = options.out / "transactions.json"
    saved.write_bytes(msgspec.json.format(msgspec.json.encode(record)))
    stores = ", ".join(map(" ".join, versions.items()))
    print(f"{machine}. {stores}. {options.callers} callers, and medians of {options.rounds}.\n")
    print(table(["", "", *HEADS], [[*names, *figures(each)] for names, each in runs.items()]))
    print(f"\n{table(['', 'Measured', 'Target'], map(cells, findings))}")
    command.note(f"wrote {saved}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="make bench-transactions",
        description="Compare transactions with etcd and PostgreSQL, and time a unique index.",
    )
    command.add_names(parser, "--parts", list(PARTS), list(PARTS))
    command.add_names(parser, "--stores", list(STORES), list(STORES))
    command.add_number(parser, "--rounds", 3, 100)
    command.add_number(parser, "--seconds", 1.5, 600)
    command.add_number(parser, "--rows", 50_000, 1_000_000)
    command.add_number(parser, "--callers", 64, 1_000)
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="DIR")
    command.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
