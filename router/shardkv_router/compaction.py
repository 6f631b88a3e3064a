"""Passing a compaction's commands on to its node. No router keeps anything of it."""

from shardkv_proto.admin import CompactNode, GetCompaction
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.text import did_you_mean
from shardkv_proto.errors import NotFound, Unavailable
from shardkv_proto.reports.queries import BeginCompaction, Compaction, FollowCompaction
from shardkv_router.peers import Peers

_NAME_CHARACTERS_MAX = 100


async def ask_node(
    peers: Peers, cluster_map: ClusterMap, command: CompactNode | GetCompaction
) -> Compaction:
    nodes = {node.name: node for node in cluster_map.nodes.values() if node.state != "retired"}
    if not (node := nodes.get(command.node)):
        name = command.node[:_NAME_CHARACTERS_MAX]
        raise NotFound(f"there is no node {name!r}{did_you_mean(name, nodes)}")
    if node.state == "down":
        raise Unavailable(f"{node.name} is down: start it, and then compact it")
    if isinstance(command, GetCompaction):
        return await peers.query(node, FollowCompaction(command.id), Compaction)
    if node.state == "faulty":
        raise Unavailable(f"{node.name} cannot write to its disk ({node.fault})")
    reserved_bytes: dict[str, int] = {}
    for id, report in (await peers.inspect_nodes(cluster_map)).items():
        if id != node.id:
            most = max(report.free_bytes_min, reserved_bytes.get(report.disk, 0))
            reserved_bytes[report.disk] = most
    return await peers.query(
        node, BeginCompaction(cluster_map.revision, reserved_bytes), Compaction
    )
