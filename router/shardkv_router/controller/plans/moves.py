"""One move of one partition. Its record alone says how far the move has got:

    waiting     the target is no replica
    copying     it is one, with a copy rate
    switching   it is in sync as well; the source hands over if it leads, and then leaves
    done        the source is no replica, and the target has no copy rate

A source leaves only once its target is in sync, and only if a quorum stays that is up.
"""

from msgspec.structs import replace

from shardkv_proto.cluster.plans import MoveState
from shardkv_proto.records import Partition, StorageId
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.partitions.split_merge import preferring
from shardkv_router.controller.planner import Move, Step


def state_of(partition: Partition, move: Move) -> MoveState:
    if move.target in partition.copy_rates:
        return "switching" if move.target in partition.in_sync else "copying"
    if move.target and move.target not in partition.replicas:
        return "waiting"
    return "waiting" if move.source in partition.replicas else "done"


def current(partition: Partition, step: Step) -> Move | None:
    """A partition makes one move at a time."""
    return next((move for move in step.moves if state_of(partition, move) != "done"), None)


def obstacle(liveness: Liveness, partition: Partition, step: Step, move: Move) -> str:
    """Why a move cannot go on now."""
    if move.target and not liveness.is_up(move.target):
        return _condition(liveness, move.target)
    if not liveness.is_up(partition.primary):
        return f"{_condition(liveness, partition.primary)}, and no other copy can lead"
    is_switching = move.target is None or state_of(partition, move) == "switching"
    if not is_switching or move.source not in partition.in_sync:
        return ""
    sound = _sound(liveness, partition, without=move.source)
    if len(sound) >= (partition.quorum if move.target else step.copies):
        return ""
    others = (node for node in partition.replicas if node != move.source and node not in sound)
    causes = " and ".join(_condition(liveness, node) for node in others)
    return f"too few copies would stay in sync, since {causes}"


def begin(partition: Partition, target: StorageId, rate: int) -> Partition:
    return replace(partition, replicas=(*partition.replicas, target), copy_rates={target: rate})


def switch(
    liveness: Liveness, partition: Partition, step: Step, move: Move
) -> tuple[Partition, str]:
    """The next record of a move that has nothing to copy and no obstacle, and the reason."""
    if partition.primary == move.source:
        sound = _sound(liveness, partition, without=move.source)
        new = min(sound, key=lambda node: (node != step.leader, node not in step.after))
        handed = replace(preferring(partition, new), primary=new, epoch=partition.epoch + 1)
        return handed, f"{liveness.name(partition.primary)} hands over to {liveness.name(new)}"
    return _without(partition, move.source), describe(liveness, move)


def abandon(liveness: Liveness, partition: Partition, move: Move) -> Partition:
    """End a move at once, by dropping whichever of its two copies is the lesser loss.

    If the quorum needs both, both stay, and the next plan drops one.
    """
    if move.target not in partition.in_sync:
        return _without(partition, move.target)
    for node in sorted(filter(None, (move.source, move.target)), key=liveness.is_up):
        stays = len(_sound(liveness, partition, without=node)) >= partition.quorum
        if move.source and node != partition.primary and (stays or node not in partition.in_sync):
            return _without(partition, node)
    return _without(partition, None)


def describe(liveness: Liveness, move: Move) -> str:
    source, target = (liveness.name(node) if node else "" for node in (move.source, move.target))
    if source and target:
        return f"a copy has moved from {source} to {target}"
    return f"{target} has a new copy" if target else f"{source} gives up its copy"


def _without(partition: Partition, node: StorageId | None) -> Partition:
    def rest(nodes: tuple[StorageId, ...]) -> tuple[StorageId, ...]:
        return tuple(other for other in nodes if other != node)

    return replace(
        partition,
        replicas=rest(partition.replicas),
        in_sync=rest(partition.in_sync),
        founders=rest(partition.founders),
        copy_rates={},
    )


def _sound(liveness: Liveness, partition: Partition, without: StorageId | None) -> list[StorageId]:
    in_sync = (node for node in partition.replicas if node in partition.in_sync)
    return [node for node in in_sync if node != without and liveness.is_up(node)]


def _condition(liveness: Liveness, node: StorageId) -> str:
    state = "catching up" if liveness.is_up(node) else liveness.state(node)
    return f"{liveness.name(node)} is {state}"
