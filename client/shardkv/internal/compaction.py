"""Having a node compact its data file, and following that to its end."""

from collections.abc import Callable

from shardkv.internal.connection import Connection
from shardkv_proto.admin import Compacted, CompactNode, GetCompaction
from shardkv_proto.errors import ConditionFailed, Error, InvalidRequest


async def compact(
    connection: Connection, node: str, progress: Callable[[float], None] | None
) -> Compacted:
    """It is begun only once, so a file that crashes its node cannot do so again and again."""
    if not isinstance(node, str):
        raise InvalidRequest(f"a node's name must be a string, not {node!r}")
    state = await connection.admin(CompactNode(node))
    while not state.ended:
        state = await connection.admin(GetCompaction(node, state.id))
        if progress:
            progress(state.progress)
    if state.problem:
        raise (ConditionFailed if state.refused else Error)(state.problem)
    return Compacted(node, state.before_bytes, state.after_bytes, state.history_bytes)
