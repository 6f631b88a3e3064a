"""The apostrophe that keeps a spreadsheet from running text, or from changing its digits.

In another program's file, the apostrophe of '07 may be part of the text. So an export signs its
header by quoting the first name and not the second, which changes nothing for other readers.
"""

import re
import reprlib

from shardkv_cli.files.readers import Ambiguous

_AT_RISK = re.compile(
    r"""'*  # Text that looks guarded is guarded again, so that reading can tell the two apart.
    ( [\t\r] | [\s\x00-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20]  # A formula.
    | \\N\Z                                                  # Null, to many importers.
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
_SIGNATURE = re.compile(r'"\w+"[,\t][^"\d\s]')


def guard(text: str) -> str:
    return f"'{text}" if _AT_RISK.match(text) else text


def sign(header: str) -> str:
    return re.sub(r"^\w+(?=[,\t])", r'"\g<0>"', header)


def is_signed(header: str) -> bool:
    return bool(_SIGNATURE.match(header))


def unguard(cell: str, has_guards: bool | None, column: str) -> str:
    """A cell with an apostrophe at both ends is taken to be quoted, not guarded."""
    looks_guarded = cell.startswith("'") and not cell.endswith("'") and _AT_RISK.match(cell)
    if looks_guarded and has_guards is None:
        raise Ambiguous(
            f"column {column!r}: {reprlib.repr(cell)} starts with an apostrophe: give --verbatim "
            "if that is part of the text, or --unguard if it is only there for a spreadsheet"
        )
    return cell[1:] if looks_guarded and has_guards else cell
