"""The manual's pages, and the code on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(p.relative_to(ROOT)) for g in ("*.md", "docs/*.md") for p in ROOT.glob(g))
MAINTAINERS_PAGES = {
    "CONTRIBUTING.md",
    "docs/architecture.md",
    "docs/benchmarks.md",
    "docs/formats.md",
}

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def text(page):
    return (ROOT / page).read_text()


def prose(page):
    return _FENCE.sub("", text(page))


def blocks(page, language):
    return [code for found, code in _FENCE.findall(text(page)) if found == language]


def lines(code):
    """Shell commands, each on one line and without its comment."""
    joined = re.sub(r"\\\n\s*|\n\s+(?=\[)", " ", code)
    bare = (re.sub(r"(^|\s)#.*", "", line).strip() for line in joined.splitlines())
    return [line for line in bare if line]


def commands(page):
    """Those of `sh` blocks, those typed in `console` blocks, and those within sentences."""
    found = [line for block in blocks(page, "sh") for line in lines(block)]
    for block in blocks(page, "console"):
        found += re.findall(r"^\$ (.*)", block, re.MULTILINE)
    spans = re.findall(r"`([^`]+)`", prose(page))
    return found + [" ".join(span.replace("\\|", "|").split()) for span in spans]


def is_synopsis(line):
    """Whether it has options in brackets, or words in capitals that stand for something."""
    unquoted = re.sub(r"'[^']*'", "", line)
    return bool(re.search(r"\[|\.\.\.| (TABLE|NAME|PLAN|DIR|NODE|COMMAND|FILE|N)\b", unquoted))
