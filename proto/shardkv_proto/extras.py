"""How to install what an optional feature needs."""

import json
import shlex
from contextlib import suppress


def install_line(extra: str) -> str:
    """By the path of the clone that this was installed from, since no registry has the name."""
    from importlib import metadata
    from urllib.parse import unquote, urlsplit

    origin = {}
    with suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("shardkv").read_text("direct_url.json") or "{}")
    folder = origin.get("dir_info")
    clone = "/path/to/shardkv" if folder is None else unquote(urlsplit(origin["url"]).path)
    editable = "--editable " if folder and folder.get("editable") else ""
    return f"pip install {editable}{shlex.quote(f'{clone}[{extra}]')}"
