"""The advice on a terminal: what to do, what to check, the commands, and then why."""

import shutil
import textwrap

from shardkv_cli.advisor.model import Advice
from shardkv_cli.advisor.phrases import basis, percent, trend, verdict
from shardkv_cli.terminal import Number, print_table, printable, styled

_WIDTH_MAX = 100
_VALUE_CHARACTERS_MAX = 24


def print_advice(advice: Advice) -> None:
    chosen = advice.recommendation
    print(styled(f"Recommendation for {advice.table}", bold=True))
    for sentence in chosen.summary:
        _paragraph(sentence, "  ")
    if advice.warnings:
        _heading("Check first")
        for warning in advice.warnings:
            _paragraph(warning, "  - ")
    if chosen.commands:
        _heading("Commands")
        print(*(f"  {command}" for command in chosen.commands), sep="\n")
    _heading("Why")
    for decision in chosen.decisions:
        _paragraph(f"{decision.topic.capitalize()}: {decision.choice}", "  ")
        _paragraph(decision.reason, "      ")
    _heading("Keys that were tried, with the busiest node's share")
    candidates = [
        [
            each.label + " (now)" * (each.current and all(salt.exists for salt in each.salt)),
            Number(percent(each.write_share)),
            Number(percent(each.data_share)),
            verdict(each, advice.candidates[0]),
        ]
        for each in advice.candidates
    ]
    print_table(["key", "writes", "data", "verdict"], candidates)
    _heading(basis(advice))
    columns = [
        [
            c.name,
            c.type,
            Number("" if c.distinct is None else f"{c.distinct:,}"),
            trend(c),
            "".join(
                f"{str(heavy.value)[:_VALUE_CHARACTERS_MAX]} ({percent(heavy.share)})"
                for heavy in c.heaviest[:1]
            ),
        ]
        for c in advice.columns
    ]
    print_table(["field", "type", "values", "over time", "commonest"], columns)


def _heading(text: str) -> None:
    print(f"\n{styled(text, bold=True)}")


def _paragraph(text: str, lead: str) -> None:
    width = max(min(shutil.get_terminal_size().columns, _WIDTH_MAX), 40)
    print(
        textwrap.fill(
            printable(text),
            width,
            initial_indent=lead,
            subsequent_indent=" " * len(lead),
            break_long_words=False,
            break_on_hyphens=False,
        )
    )
