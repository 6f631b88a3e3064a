"""How a table's primary answers for a row that an entry names.

It answers once an entry of its own has committed, which proves that it still leads, and that what
it read at the end of its log is so. That entry restates the row's place in the index.
"""

from collections.abc import Callable

from shardkv_proto.encoding.entry_cache import EntryCache
from shardkv_server.core.features.global_index.unique.messages import (
    Answer,
    AskOwners,
    Question,
    TellOwners,
)
from shardkv_server.core.features.global_index.unique.trigger import UniqueTrigger
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.rows import STEP_WEIGHT
from shardkv_server.core.runtime import PeerMessage
from shardkv_server.core.storage.store import Damaged


def tell_owners(
    hosted: HostedPartition | None, batch: AskOwners, reply: Callable[[PeerMessage], None]
) -> None:
    refusal, leader = TellOwners(0, batch.call, 0, []), hosted and hosted.admit()
    if not isinstance(leader, Leader) or not (now_ms := leader.stamps.clock.time_ms()):
        reply(refusal)
        return
    evaluation, cache, answers = Evaluation(leader, now_ms), EntryCache(), []
    proposal = evaluation.proposal
    try:
        for question in batch.questions:
            if proposal.room.is_used_up or cache.elements >= STEP_WEIGHT:
                break
            answers.append(_answer(leader, evaluation, cache, question))
    except Damaged:
        reply(refusal)
        return

    def done(committed: bool) -> None:
        reply(TellOwners(0, batch.call, proposal.version, answers) if committed else refusal)

    leader.propose(proposal, done)


def _answer(
    leader: Leader, evaluation: Evaluation, cache: EntryCache, question: Question
) -> Answer:
    """Raises `Damaged`."""
    entry, owner, proposal = question.entry, question.owner, evaluation.proposal
    trigger, position = leader.triggers.get(question.index), owner.position
    if not isinstance(trigger, UniqueTrigger) or trigger.is_in_doubt(entry, position, cache):
        return Answer.BUSY
    has = trigger.has(evaluation, entry, position, cache)
    if has and not owner.is_claim:
        return Answer.HAS
    is_claimed = not has and trigger.is_claimed(entry, position)
    if (is_claimed and position <= question.rival) or leader.outbox.is_full_at(position):
        return Answer.BUSY
    # The claim may be from an earlier primary, whose stamps were ahead of what it committed.
    proposal.version = max(proposal.version, owner.version + 1)
    if (item := (question.index, entry, has)) not in proposal.owed.get(position, ()):
        proposal.owe(position, [item])
    return Answer.HAS if has else Answer.GONE
