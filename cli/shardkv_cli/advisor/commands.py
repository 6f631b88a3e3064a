"""The shell lines that create a design, or that take a live table to it."""

import csv
import io
import re

from shardkv_cli.advisor.model import CandidateKey, Partitions, Plain
from shardkv_cli.advisor.study import COPIES, Study
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import command_line, key_options, plain
from shardkv_proto.limits import NAME_CHARACTERS_MAX
from shardkv_proto.records import Table
from shardkv_router.controller.catalog.tables import SPLIT_BYTES_DEFAULT


def commands(study: Study, schema: Schema, design: CandidateKey, live: Table | None) -> list[str]:
    table, lines = study.workload.table, []
    options = [*key_options(schema), *_partition_options(design.partitions)]
    if live is None:
        copies = ["--replicas", study.nodes] if study.nodes < COPIES else []
        lines.append(command_line("table", "create", table, options=[*options, *copies]))
    elif live.schema != schema:
        lines.append(command_line("table", "rekey", table, options=[*options, "--approve"]))
    existing = live.indexes if live else ()
    names = {index.name for index in existing}
    for index in design.indexes:
        if any([c.name for c in e.columns][: len(index.on)] == index.on for e in existing):
            continue
        name = stem = re.sub(r"\W+", "_", "_".join(["by", *index.on]))[: NAME_CHARACTERS_MAX - 4]
        while name in names:
            name = f"{stem}_{len(names)}" if name == stem else f"{name}_"
        names.add(name)
        on = ",".join(f"{column}:{study.columns[column].type}" for column in index.on)
        place = [f"--{index.scope}", *(["--by", index.by] if index.by else [])]
        lines.append(command_line("index", "create", table, name, options=["--on", on, *place]))
    kept = live.salts if live and live.schema == schema else ()
    salted = [list(map(plain, schema.decode(salt.prefix))) for salt in kept]
    for salt in design.salt:
        if salt.key not in salted:
            options = ["--buckets", salt.buckets, "--approve"]
            lines.append(command_line("salt", table, key=salt.key, options=options))
    return lines


def _partition_options(partitions: Partitions) -> list[object]:
    if partitions.policy == "fixed":
        return ["--partitions", partitions.count]
    if partitions.policy == "proportional":
        return ["--partitions-per-node", partitions.per_node]
    size = partitions.split_bytes or SPLIT_BYTES_DEFAULT
    options: list[object] = ["--split-size", f"{size // 10**6}MB"] * (size != SPLIT_BYTES_DEFAULT)
    for point in partitions.split_at:
        options += ["--split-at", _as_csv(point)]
    return options


def _as_csv(values: list[Plain]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(values)
    return text.getvalue().removesuffix("\r\n")
