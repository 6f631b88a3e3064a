"""Paths that a user gives."""

from os import PathLike
from pathlib import Path

from shardkv_proto.errors import InvalidRequest

_ADVICE = (
    "only files on this machine are read and written: "
    "give a local path, and copy to or from it with another tool"
)


def local_path(given: str | PathLike[str], advice: str = _ADVICE) -> Path:
    """Refuse a URL, which would otherwise name a folder such as `s3:` on this machine."""
    path = Path(given)
    # A Path has lost one slash of the two, so the colon is all that is left to go by.
    if path.parts and path.parts[0].endswith(":"):
        raise InvalidRequest(f"{path.parts[0]}// starts a URL, and {advice}")
    return path
