"""Text for people. Whatever came from a user is shown, and never obeyed by the terminal."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

from shardkv_proto.encoding.text import counted as counted

_GAP = "  "
_CELL_WIDTH_MAX = 40


def printable(text: str) -> str:
    """Spell out control characters, line breaks and marks that reorder text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def note(message: str) -> None:
    """One line on stderr, which keeps stdout for data."""
    print(printable(message), file=sys.stderr, flush=True)


def is_terminal() -> bool:
    return sys.stdout.isatty()


def confirm(action: str) -> None:
    """Returns only if the user agrees to something, such as "delete 3 rows"."""
    if not sys.stdin.isatty():
        raise click.UsageError(f"Nothing was changed. Give --yes to {action}.")
    click.confirm(f"{action[0].upper()}{action[1:]}?", abort=True, err=True)


def styled(text: str, **style: Any) -> str:
    colourful = is_terminal() and not os.environ.get("NO_COLOR")
    return click.style(printable(text), **style) if colourful else printable(text)


class Number(str):
    """Text that is aligned to the right in a table."""

    __slots__ = ()


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], *, fit: bool = False
) -> int:
    """Print aligned columns, and return how many were shown.

    With `fit`, long cells are cut, and the columns past the terminal's edge are left out.
    """
    from rich.cells import cell_len, set_cell_size

    lines: list[list[str]] = [[] for _ in range(len(rows) + 1)]
    room = shutil.get_terminal_size().columns + len(_GAP)
    for number, column in enumerate(zip(headings, *rows, strict=True)):
        cells = list(map(printable, column))
        width = max(map(cell_len, cells))
        if fit:
            last = number == len(headings) - 1
            width = min(width, max(_CELL_WIDTH_MAX, room - len(_GAP) if last else 0))
            room -= width + len(_GAP)
            if room < 0 and number:
                break
        right = any(isinstance(cell, Number) for cell in column)
        for line, cell in zip(lines, cells, strict=True):
            spare = width - cell_len(cell)
            if spare < 0:
                line.append(set_cell_size(cell, width - 1) + "…")
            else:
                line.append(" " * spare + cell if right else cell + " " * spare)
    heading, *body = (_GAP.join(line).rstrip() for line in lines)
    print(styled(heading, bold=True), *body, sep="\n")
    return len(lines[0])


def print_fields(fields: Mapping[str, str]) -> None:
    """A name and its whole value on each line."""
    width = max((len(printable(name)) for name in fields), default=0)
    for name, value in fields.items():
        print(styled(printable(name).ljust(width), bold=True), printable(value), sep=_GAP)


@contextmanager
def progress(
    label: str, total: int | None, *, show: bool = True
) -> Iterator[Callable[[int], None]]:
    """A bar on stderr, if that is a terminal. Yields a function that takes the amount done."""
    if not (show and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        task = bars.add_task(escape(printable(label)), total=total)
        yield lambda done: bars.update(task, completed=done)
