"""Text for people. Whatever came from a user is shown, and never obeyed by the terminal."""

import sys


def printable(text: str) -> str:
    """Spell out control characters, line breaks and marks that reorder text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def note(message: str) -> None:
    """One line on stderr, which keeps stdout for data."""
    print(printable(message), file=sys.stderr, flush=True)
