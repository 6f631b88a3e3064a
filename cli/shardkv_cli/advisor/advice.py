"""Chooses among the candidates."""

from shardkv_cli.advisor import reasons
from shardkv_cli.advisor.candidates import propose
from shardkv_cli.advisor.cautions import cautions
from shardkv_cli.advisor.commands import commands
from shardkv_cli.advisor.model import Advice, CandidateKey, LiveTable, Recommendation, Workload
from shardkv_cli.advisor.replay import replay
from shardkv_cli.advisor.sample import Sample
from shardkv_cli.advisor.study import Study
from shardkv_proto.encoding.schema import check_name

KEEP_WITHIN_COST = 0.15  # A live table keeps its key unless another is better by more.


def advise(
    data: Sample, workload: Workload, writes: Sample | None = None, live: LiveTable | None = None
) -> Advice:
    """`data` is in arrival order, unless `writes` shows that order instead."""
    check_name("table", workload.table)
    study = Study(data, writes or data, workload, live)
    tried = [(schema, each) for schema in propose(study) for each in replay(study, schema)]
    tried.sort(key=lambda pair: _rank(pair[1]))
    (schema, best), candidates = tried[0], [each for _, each in tried]
    return Advice(
        table=workload.table,
        rows=data.rows,
        size_bytes=data.size_bytes,
        nodes=study.nodes,
        recommendation=Recommendation(
            summary=list(reasons.summary(study, schema, best)),
            shard=not study.fits_one_machine,
            method=best.method,
            hash=best.hash,
            sort=best.sort,
            range=best.range,
            salt=best.salt,
            partitions=best.partitions,
            route=reasons.ROUTES[workload.clients][0],
            indexes=best.indexes,
            decisions=list(reasons.decisions(study, schema, candidates)),
            commands=commands(study, schema, best),
        ),
        candidates=candidates,
        columns=[study.columns[name] for name in data.types],
        warnings=list(cautions(study, schema, candidates)),
    )


def _rank(candidate: CandidateKey) -> tuple[bool, bool, bool, float]:
    cost = candidate.cost - KEEP_WITHIN_COST * candidate.current
    return not candidate.unique, candidate.unproven, not _suffices(candidate), cost


def _suffices(candidate: CandidateKey) -> bool:
    """Whether it is a live table's key, is sound, and serves every request with what it has."""
    is_served = all(index.exists or index.unique for index in candidate.indexes)
    is_together = all(each.crossing_share < 1 for each in candidate.transactions)
    return candidate.current and not candidate.rises and is_served and is_together
