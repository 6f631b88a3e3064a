import os
import shlex
import subprocess
import sysconfig

import pytest


@pytest.fixture
def complete(sh, monkeypatch):
    monkeypatch.setattr("shardkv_cli.completion._TIMEOUT_SECONDS", 60)  # For a busy machine.

    def offered(line):
        words = ["shardkv", *line.split(" ")]
        sh.environment |= {
            "_SHARDKV_COMPLETE": "bash_complete",
            "COMP_WORDS": shlex.join(words),
            "COMP_CWORD": str(len(words) - 1),
        }
        result = sh.run("")
        assert result.stderr == ""
        return [line.partition(",")[2] for line in result.stdout.split()]

    return offered


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sta", ["status"]),
        ("rebalance app", ["approve"]),
        ("status --wat", ["--watch"]),
        ("get users --route d", ["direct"]),
        ("scan users --where x", []),
        ("mistyped x", []),
    ],
)
def test_commands_and_options(complete, line, expected):
    assert complete(line) == expected


@pytest.mark.parametrize("command", ["get", "scan", "table drop", "index list", "verify"])
def test_tables(kv, complete, command):
    assert complete(f"{command} {kv.table[:-1]}") == [kv.table]


def test_indexes(kv, complete):
    kv.run("index create T by_value --on value:str --local")
    assert complete(f"query {kv.table} by") == ["by_value"]
    assert complete(f"index drop {kv.table} by") == ["by_value"]
    assert complete("query no-such-table by") == []


def test_processes(cluster, complete, tmp_path):
    assert complete(f"local kill --dir {cluster.directory} no") == ["node1", "node2", "node3"]
    assert complete(f"local kill --dir {tmp_path} no") == []


def test_a_bad_address_offers_no_tables_and_no_error(kv, complete):
    assert complete(f"get --cluster 127.0.0.1:port {kv.table[:-1]}") == []


def test_the_manuals_line_sets_bash_up():
    script = """
        eval "$(_SHARDKV_COMPLETE=bash_source shardkv)"
        COMP_WORDS=(shardkv delete-r) COMP_CWORD=1
        _shardkv_completion shardkv
        echo "${COMPREPLY[@]}"
    """
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    shown = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert shown == b"delete-range\n"
