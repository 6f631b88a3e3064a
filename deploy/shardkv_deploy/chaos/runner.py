"""One run: start a cluster, work it while breaking it, heal it, and judge what happened."""

import shutil
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import product
from pathlib import Path
from random import Random
from typing import get_args

import msgspec
from msgspec import Struct, field

from shardkv import Database, Error, Route
from shardkv_deploy.chaos.faults import Fault, Planned, schedule
from shardkv_deploy.chaos.operator import PAUSE_SECONDS, Operator
from shardkv_deploy.chaos.testbed import Testbed, open_testbed
from shardkv_deploy.chaos.workloads import WORKLOADS, Caller, Workload
from shardkv_deploy.chaos.workloads.base import Outcome

ROUTES: tuple[Route, ...] = get_args(Route)

# A patient client rides out a failover. A hasty one gives up, and is left in doubt.
TIMEOUT_SECONDS = {"patient": 10.0, "hasty": 0.7}
CHECK_TIMEOUT_SECONDS = 30.0
OPERATOR_TIMEOUT_SECONDS = 3.0

# A run proves little unless each workload got this many answers on each route, once faults began.
ANSWERS_MIN = 10


class Event(Struct, frozen=True):
    seconds: float  # As in the histories.
    time: str  # As in the logs.
    text: str


class Report(Struct):
    seed: int
    ok: bool = False
    faults: int = 0
    calls: dict[str, dict[str, int]] = field(default_factory=dict)  # By workload and outcome.
    changes: dict[str, int] = field(default_factory=dict)  # Moves, splits and merges.
    problems: list[str] = field(default_factory=list)
    timeline: list[Event] = field(default_factory=list)
    evidence: str | None = None  # The folder with the history and the logs, after a failure.


def run_chaos(
    *,
    seed: int,
    seconds: float,
    faults: Mapping[str, Fault],
    workloads: Mapping[str, type[Workload]] = WORKLOADS,
    nodes: int = 4,
    zookeeper: str | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> Report:
    with open_testbed(nodes, zookeeper) as bed, bed.connect(timeout=CHECK_TIMEOUT_SECONDS) as db:
        run = _Run(bed, seed, on_event)
        with run.noting_errors("the run"):
            run.workloads += [kind(db, name, run.clock) for name, kind in workloads.items()]
            with run.working(), run.operating():
                run.inject(schedule(seed, seconds, list(faults)), faults, seconds)
                run.demand_health()
            run.check(db)
        return run.conclude()


class _Run:
    def __init__(self, bed: Testbed, seed: int, on_event: Callable[[Event], None]) -> None:
        self.workloads: list[Workload] = []
        self._bed = bed
        self._on_event = on_event
        self._report = Report(seed)
        self._began = time.monotonic()
        self._first_fault = float("inf")
        self._over = threading.Event()
        bed.note = self.note

    def clock(self) -> float:
        return time.monotonic() - self._began

    def note(self, text: str) -> None:
        event = Event(round(self.clock(), 2), datetime.now().time().isoformat("milliseconds"), text)
        self._report.timeline.append(event)
        self._on_event(event)

    @contextmanager
    def noting_errors(self, who: str) -> Iterator[None]:
        """An error is one more problem, and no reason to lose the evidence."""
        try:
            yield
        except Error as error:
            self._report.problems.append(f"{who} met {type(error).__name__}: {error}")
        except Exception:  # noqa: BLE001
            self._report.problems.append(f"{who} crashed: {traceback.format_exc()}")

    @contextmanager
    def working(self) -> Iterator[None]:
        with ExitStack() as stack:
            threads = []
            for route, (temper, timeout) in product(ROUTES, TIMEOUT_SECONDS.items()):
                db = stack.enter_context(self._bed.connect(route, timeout=timeout))
                for workload in self.workloads:
                    table = db.table(workload.name)
                    for number in range(workload.threads_per_client):
                        name = f"{route}/{temper}/{number}"
                        random = Random(f"{self._report.seed} {workload.name} {name}")
                        arguments = workload, Caller(name, db, table, random)
                        threads.append(
                            threading.Thread(target=self._work, args=arguments, daemon=True)
                        )
            stack.callback(self._over.set)
            for thread in threads:
                thread.start()
            self.note(f"{len(threads)} callers at work")
            with self.noting_errors("the run"):
                yield
            self._over.set()
            for thread in threads:
                thread.join()

    def _work(self, workload: Workload, caller: Caller) -> None:
        with self.noting_errors(f"{workload.name}: {caller.name}"):
            while not self._over.wait(caller.random.uniform(0, 2 * workload.pause_seconds)):
                workload.step(caller)

    @contextmanager
    def operating(self) -> Iterator[None]:
        """Change the layout meanwhile, and afterwards see the last plan to its end."""
        over = threading.Event()

        def operate() -> None:
            with self.noting_errors("the operator"):
                while not over.wait(PAUSE_SECONDS):
                    operator.step()

        with self._bed.connect(timeout=OPERATOR_TIMEOUT_SECONDS) as db:
            operator = Operator(db, self._bed.map, Random(f"{self._report.seed} operator"))
            thread = threading.Thread(target=operate, daemon=True)
            thread.start()
            try:
                yield
            finally:
                over.set()
            thread.join()
        with self._bed.connect(timeout=CHECK_TIMEOUT_SECONDS) as db:
            changes = self._report.changes = operator.finish(db)
        self._bed.cluster.wait_healthy()
        self.note("made " + ", ".join(f"{count} {kind}" for kind, count in changes.items()))

    def inject(self, plan: list[Planned], faults: Mapping[str, Fault], seconds: float) -> None:
        """Where mending takes long, the rest of the schedule is put off and keeps its spacing."""
        moments = [(p.start, p) for p in plan] + [(p.end, p) for p in plan]
        active: dict[Planned, ExitStack] = {}
        previous = 0.0
        with ExitStack() as stack:
            for moment, planned in sorted(moments, key=lambda pair: pair[0]):
                time.sleep(moment - previous)
                previous = moment
                if planned in active:
                    active.pop(planned).close()
                    self.note(f"{planned.fault} ends")
                    continue
                active[planned] = stack.enter_context(ExitStack())
                fault = faults[planned.fault](self._bed, Random(planned.seed))
                victims = active[planned].enter_context(fault)
                self.note(f"{planned.fault}: {victims or 'no victim is left'}")
                if victims:
                    self._report.faults += 1
                    self._first_fault = min(self._first_fault, self.clock())
        time.sleep(seconds - previous)

    def demand_health(self) -> None:
        if dead := sorted(set(self._bed.cluster.names()) - set(self._bed.awake())):
            raise Error(f"{', '.join(dead)} exited unasked")
        self._bed.cluster.wait_healthy()
        self.note("healthy again")

    def check(self, db: Database) -> None:
        problems = self._report.problems
        for workload in self.workloads:
            with self.noting_errors(f"{workload.name}: the check"):
                problems += [f"{workload.name}: {problem}" for problem in workload.check()]
        problems += self._idleness()
        verification = db.verify()
        if not verification.ok:
            problems.append(f"verify: {verification.findings}")
        self.note(f"checked the histories, and {verification.rows:,} rows by checksum")

    def _idleness(self) -> Iterator[str]:
        if not self._report.faults:
            yield "too little happened: there was no time for a fault"
            return
        for workload in self.workloads:
            answers = Counter(
                entry.caller.partition("/")[0]
                for entry in workload.history
                if entry.outcome == "ok" and entry.start > self._first_fault
            )
            if idle := [route for route in ROUTES if answers[route] < ANSWERS_MIN]:
                yield (
                    f"too little happened: {workload.name} got fewer than {ANSWERS_MIN} answers "
                    f"by route {', '.join(idle)} once faults began"
                )

    def conclude(self) -> Report:
        report, cluster = self._report, self._bed.cluster
        for name in cluster.names():
            if b"Traceback (most recent call last)" in cluster.log_path(name).read_bytes():
                report.problems.append(f"{name} logged a traceback")
        for workload in self.workloads:
            outcomes = Counter(entry.outcome for entry in workload.history)
            report.calls[workload.name] = {each: outcomes[each] for each in get_args(Outcome)}
        report.ok = not report.problems
        if not report.ok:
            self._keep_evidence()
        return report

    def _keep_evidence(self) -> None:
        folder = Path(tempfile.mkdtemp(prefix=f"shardkv-chaos-{self._report.seed}-"))
        self._report.evidence = str(folder)
        for name in self._bed.cluster.names():
            shutil.copy(self._bed.cluster.log_path(name), folder)
        for workload in self.workloads:
            lines = msgspec.json.Encoder().encode_lines(workload.history)
            (folder / f"{workload.name}.jsonl").write_bytes(lines)
        (folder / "report.json").write_bytes(msgspec.json.format(msgspec.json.encode(self._report)))
