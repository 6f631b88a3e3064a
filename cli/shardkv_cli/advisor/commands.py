"""The shell lines that create a design, or that take a live table to it.

None runs a plan: a salt or a rekey copies the table, so the user reads its plan first.
"""

import csv
import io

from shardkv_cli.advisor.model import CandidateKey, IndexAdvice, Partitions, Plain
from shardkv_cli.advisor.study import COPIES, Study
from shardkv_proto.encoding.indexes import INDEXES_MAX, Index, parse_index_columns
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import command_line, key_options
from shardkv_proto.errors import InvalidRequest
from shardkv_router.controller.catalog.tables import SPLIT_BYTES_DEFAULT


def commands(study: Study, schema: Schema, design: CandidateKey) -> list[str]:
    """Plans come last, since no index can be created while one runs."""
    table = study.workload.table
    if len(design.indexes) > INDEXES_MAX:
        raise InvalidRequest(f"that would take the table past its limit of {INDEXES_MAX} indexes")
    lines = [_create_index(study, schema, index) for index in design.indexes if not index.exists]
    options: list[object] = [*key_options(schema)]
    for point in design.partitions.split_at:
        options += ["--split-at", _as_csv(point)]
    if not study.live:
        options += _partition_options(design.partitions)
        options += ["--replicas", study.nodes] if study.nodes < COPIES else []
        lines.insert(0, command_line("table", "create", table, options=options))
    elif not design.current:  # Its keys cannot be salted until it has them.
        if design.partitions.split_bytes not in (None, study.live.record.partitioning.split_bytes):
            options += _partition_options(design.partitions)
        return [*lines, command_line("table", "rekey", table, options=options)]
    return lines + [
        command_line("salt", table, key=salt.key, options=["--buckets", salt.buckets])
        for salt in design.salt
        if not salt.exists
    ]


def _create_index(study: Study, schema: Schema, index: IndexAdvice) -> str:
    on = ",".join(
        f"{name}:{study.columns[name].type}{':desc' * (name in index.descending)}"
        for name in index.on
    )
    Index(name=index.name, columns=parse_index_columns(on), scope=index.scope).check(schema)
    options = ["--on", on, "--unique" if index.unique else f"--{index.scope}"]
    options += ["--by", index.by] if index.by else []
    return command_line("index", "create", study.workload.table, index.name, options=options)


def _partition_options(partitions: Partitions) -> list[object]:
    if partitions.policy == "fixed":
        return ["--partitions", partitions.count]
    if partitions.policy == "proportional":
        return ["--partitions-per-node", partitions.per_node]
    size = partitions.split_bytes or SPLIT_BYTES_DEFAULT
    return ["--split-size", f"{size // 10**6}MB"] if size != SPLIT_BYTES_DEFAULT else []


def _as_csv(values: list[Plain]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(values)
    return text.getvalue().removesuffix("\r\n")
