"""Prints the blocking.py of an aio.py, which is that file less its waiting. See `make blocking`."""

import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parent / "shardkv" / "aio.py"
HEADER = '"""The blocking client. Generated from aio.py by `make blocking`: edit that file."""'

REPLACEMENTS = {
    r'\A"""[\s\S]*?"""': HEADER,
    r"\basync (def|for|with)\b": r"\1",
    r"\[(\w+) for \1 in (\w+)\]": r"list(\2)",
    r"\bawait ": "",
    r"\b__a(enter|exit|iter|next)__\b": r"__\1__",
    r"\bStopAsyncIteration\b": "StopIteration",
    r"\bdrivers\.asynchronous\b": "drivers.blocking",
    r"\badministration\.aio\b": "administration.blocking",
}


def generate(source: Path) -> str:
    text = source.read_text()
    for pattern, replacement in REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    for step in (["check", "--quiet", "--select", "I", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *step, "--stdin-filename", str(source)]
        text = subprocess.check_output(ruff, input=text, text=True)
    return text


if __name__ == "__main__":
    sys.stdout.write(generate(Path(sys.argv[1]) if sys.argv[1:] else SOURCE))
