"""What `make bench` and the other benchmarks share as commands."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import uvloop

from shardkv_deploy.bench.driver import interrupt_on_sigterm
from shardkv_proto.errors import Error


class Missing(Error):
    """A measurement needs something that this machine or this user lacks."""


def require(*programs: str) -> None:
    if lacking := [program for program in programs if not shutil.which(program)]:
        raise Missing(f"it needs {' and '.join(lacking)} on the PATH")


def environment() -> dict[str, str]:
    """For a child process. Any settings of shardkv's are for another cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SHARDKV_")}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def up_to(most: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"give a number above 0, up to {most:,}")
        return value

    return number


def add_number(parser: argparse.ArgumentParser, flag: str, default: float, most: float) -> None:
    kind = up_to(most, type(default))
    parser.add_argument(flag, type=kind, default=default, metavar="N", help=f"default: {default:,}")


def add_names(
    parser: argparse.ArgumentParser, flag: str, known: Sequence[str], default: Sequence[str] | None
) -> None:
    def names(text: str) -> list[str]:
        chosen = list(known) if text == "all" else list(dict.fromkeys(text.lower().split(",")))
        if not set(chosen) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
        return chosen

    choices = f"all, or some of {', '.join(known)}"
    parser.add_argument(flag, type=names, default=default, metavar="NAME[,...]", help=choices)


def run(work: Coroutine[Any, Any, None]) -> None:
    interrupt_on_sigterm()
    try:
        uvloop.run(work)
    except Error as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
