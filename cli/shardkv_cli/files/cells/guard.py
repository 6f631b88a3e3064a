"""The apostrophe that keeps a spreadsheet from running text, or from changing its digits."""

import re

_AT_RISK = re.compile(
    r"""'*  # Text that looks guarded is guarded again, so that reading can tell the two apart.
    ( [\t\r] | [\s\x00-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20]  # A formula.
    | \ *( 0[0-9]+(\.[0-9]+)?                                # Leading zeros.
         | [0-9]*\.[0-9]*0                                   # Trailing zeros.
         | [0-9]{12,} | (?=.{17})[0-9]*\.[0-9]+              # Digits that would be rounded.
         | [0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+                  # A code such as 12E3.
         | [0-9]{1,3}(,[0-9]{3})+(\.[0-9]+)? | [0-9]+\.      # Numbers that would be respelled.
         | \([0-9.,]+\) | [$€£][0-9.,]+ | [0-9.,]+%
         | [0-9]{1,2}[-/][0-9]{1,2}                          # Codes that would become dates.
         | (jan|feb|mar|march|apr|may|jun|jul|aug|sept?|oct|nov|dec)-?[0-9]{1,2}
         )\ *\Z
    )""",
    re.VERBOSE | re.IGNORECASE,
)


def guard(text: str) -> str:
    return f"'{text}" if _AT_RISK.match(text) else text


def unguard(cell: str) -> str:
    """A cell with an apostrophe at both ends is taken to be quoted, not guarded."""
    guarded = cell.startswith("'") and not cell.endswith("'") and _AT_RISK.match(cell)
    return cell[1:] if guarded else cell
