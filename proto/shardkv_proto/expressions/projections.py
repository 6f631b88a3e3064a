"""Picking some paths of a row."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta
from msgspec.msgpack import Decoder

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.paths import MISSING, Path, Step
from shardkv_proto.expressions.tree import decode_tree, encode_tree
from shardkv_proto.limits import SCAN_FIELDS_MAX

_decoder: Decoder[list[Path]] = Decoder(Annotated[list[Path], Meta(max_length=SCAN_FIELDS_MAX)])


def encode_projection(paths: Sequence[Path]) -> bytes:
    """No bytes stand for the whole row."""
    if len(paths) > SCAN_FIELDS_MAX:
        raise InvalidRequest(
            f"the scan asks for too many fields; the limit is {SCAN_FIELDS_MAX:,}", "too_large"
        )
    return encode_tree(paths) if paths else b""


def decode_projection(encoded: bytes) -> list[Path]:
    return decode_tree(_decoder, encoded) if encoded else []


class _Picked(dict[Step, Any]):
    """Some of the parts of a list or a mapping."""

    def assemble(self) -> Any:
        parts = {k: part.assemble() if type(part) is _Picked else part for k, part in self.items()}
        is_list = any(type(step) is int for step in parts)
        return [parts[place] for place in sorted(parts)] if is_list else parts


def project(row: Mapping[str, Any], paths: Sequence[Path]) -> dict[str, Any]:
    """Each value that is there, within its mappings and lists. A list closes its gaps."""
    picked, is_flat = _Picked(), True
    for path in paths:
        if len(path.steps) == 1:
            if (name := str(path.steps[0])) in row:
                picked[name] = row[name]
            continue
        steps, value = path.locate(row)
        if value is MISSING:
            continue
        parent, is_flat = picked, False
        for step in steps[:-1]:
            parent = parent.setdefault(step, _Picked())
            if type(parent) is not _Picked:  # All of it has been picked.
                break
        else:
            parent[steps[-1]] = value
    return dict(picked) if is_flat else picked.assemble()  # type: ignore[arg-type]
