"""A transaction's claims, which its home makes once it holds all its locks.

Its rows' changes are netted for each entry, so that a value can pass from one row to another. The
locks stand for the claims: whoever asks about such a row is told that it is busy.
"""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.operations import Detail, Kind, Outcome, Status
from shardkv_proto.transactions import Commit, Noted
from shardkv_server.core.features.global_index.unique.claimant import (
    NODE_CLAIMS_MAX,
    OVERLOADED,
    Claim,
    Claimant,
    Verdict,
)
from shardkv_server.core.partition.outbox.messages import OutboxItem

_GRANTED = Outcome(Status.OK)
_UNKNOWN_INDEX = Outcome(Status.RETRY, value=b"the transaction's nodes differ on a unique index")
_TOO_MANY = Outcome(
    Status.INVALID,
    value=f"the transaction limit is {NODE_CLAIMS_MAX:,} unique values, gained or lost".encode(),
)

# Takes OK, why the transaction cannot go on, or None if it is to give way to another write. With
# that come the reads which its claims now keep true, and which they would otherwise spoil.
Done = Callable[[Outcome | None, set[Noted]], None]


def claim_values(
    claimant: Claimant,
    cluster_map: ClusterMap,
    commit: Commit,
    changes: Iterable[tuple[int, bytes, bytes, bool]],
    stamp: int,
    done: Done,
) -> None:
    """Each change is an index, an entry, a row, and whether that gets the entry or loses it."""
    items = [OutboxItem(id, entry, row, stamp, is_gained) for id, entry, row, is_gained in changes]
    if not any(item.present for item in items):
        done(_GRANTED, set())
        return
    if len(items) > NODE_CLAIMS_MAX:
        done(_TOO_MANY, set())
        return
    claims = _claims_of(cluster_map, items)
    if claims is None or claimant.is_full:
        done(_UNKNOWN_INDEX if claims is None else OVERLOADED, set())
        return
    ordinals = {(id, w.position): w.ordinal for id, w in commit.writes if w.kind != Kind.CHECK}
    claims.sort(key=lambda claim: ordinals[claim.table.layout, claim.position])
    firsts: dict[tuple[int, bytes], Claim] = {}
    for claim in claims:
        if (first := firsts.setdefault((claim.index.id, claim.entry), claim)) is not claim:
            claim.verdict, claim.owner = Verdict.TAKEN, first.position
    unsettled = set(firsts.values())

    def settled(claim: Claim) -> None:
        unsettled.remove(claim)
        if not unsettled:
            done(_outcome(claims, ordinals), _kept_true(commit, claims))

    for claim in firsts.values():
        claimant.claim(claim, settled)


def _claims_of(cluster_map: ClusterMap, items: Sequence[OutboxItem]) -> list[Claim] | None:
    """None if this node does not know of one of the indexes."""
    yielding: dict[tuple[int, bytes], tuple[bytes, ...]] = {}
    for item in items:
        if not item.present:
            key = item.layout, item.key
            yielding[key] = (*yielding.get(key, ()), item.position)
    indexes = {}
    for id in {item.layout for item in items}:
        entries = cluster_map.layout(id)
        if not (entries and (table := cluster_map.table_with_id(entries.table.index_of))):
            return None
        indexes[id] = table, next(index for index in table.indexes if index.id == id)
    return [
        Claim(*indexes[i.layout], i.key, i.position, i.version, yielding.get((i.layout, i.key), ()))
        for i in items
        if i.present
    ]


def _outcome(claims: list[Claim], ordinals: dict[tuple[int, bytes], int]) -> Outcome | None:
    refused = {claim.verdict: claim for claim in reversed(claims)}  # The first of each kind.
    if taken := refused.get(Verdict.TAKEN):
        refusal, index = taken.refusal(), ordinals[taken.table.layout, taken.position]
        return replace(refusal, detail=replace(refusal.detail or Detail(), index=index))
    if unreached := refused.get(Verdict.UNREACHED):
        return unreached.refusal()
    return None if Verdict.BUSY in refused else _GRANTED


def _kept_true(commit: Commit, claims: list[Claim]) -> set[Noted]:
    """No other row can have a value that is granted, but for one that yields it. If that was read
    too, the transaction knows all there is to know of the entry.
    """
    read = {(each.layout, each.start) for each in commit.reads if not each.end}
    held = {
        (claim.index.id, claim.entry)
        for claim in claims
        if claim.verdict is Verdict.GRANTED
        and all((claim.table.layout, position) in read for position in claim.yielding)
    }
    return {each for each in commit.reads if (each.layout, each.start) in held}
