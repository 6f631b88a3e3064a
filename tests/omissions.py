"""Hooks that end a run by saying which tests it did not run, and why."""

from collections import Counter, defaultdict

import pytest

LEFT_OUT = pytest.StashKey[dict]()  # How many tests have each reason.
MARKERS = ("soak", "compose")


def pytest_deselected(items):
    for item in items:
        reasons = dict(line.partition(": ")[::2] for line in item.config.getini("markers"))
        counts = item.config.stash.setdefault(LEFT_OUT, {})
        marker = next(filter(item.get_closest_marker, MARKERS), None)
        is_the_cause = marker and f"not {marker}" in item.config.option.markexpr
        reason = reasons[marker] if is_the_cause else "not chosen by -k or -m"
        counts[reason] = counts.get(reason, 0) + 1


def pytest_sessionfinish(session):
    """Under xdist only the workers collect tests, and each collects them all."""
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["left_out"] = session.config.stash.get(LEFT_OUT, {})


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if counts := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[LEFT_OUT] = counts


@pytest.hookimpl(wrapper=True, tryfirst=True)  # So that it comes last.
def pytest_terminal_summary(terminalreporter, config):
    yield
    skipped = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        skipped[reason][report.nodeid.partition("::")[0]] += 1
    terminalreporter.section("not run")
    for reason, count in config.stash.get(LEFT_OUT, {}).items():
        terminalreporter.line(f"{count} left out: {reason}")
    for reason, files in sorted(skipped.items()):
        terminalreporter.line(f"{files.total()} skipped: {reason} ({', '.join(sorted(files))})")
    if not skipped:
        terminalreporter.line("Nothing was skipped.")
