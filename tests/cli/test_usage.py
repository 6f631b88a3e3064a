"""What the command does before it reaches a cluster."""

import sys

import pytest

from shardkv_cli.commands import demo
from shardkv_cli.main import COMMANDS
from shardkv_deploy.processes import PortClaims
from tests.cli.running import Shell


@pytest.fixture
def nowhere():
    ports = PortClaims()
    yield Shell("t", SHARDKV_CLUSTER=f"127.0.0.1:{ports.claim()}")
    ports.release()


def test_the_demo_names_its_program_by_a_relative_path_where_that_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(sys.prefix)
    assert demo._program() == ["bin/shardkv"]
    monkeypatch.chdir("bin")  # A bare name would be looked for on the PATH.
    assert demo._program() == [f"{sys.prefix}/bin/shardkv"]


def test_help_lists_every_command_and_each_has_its_own(nowhere):
    overview = nowhere.run("--help").stdout
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        own = nowhere.run(f"{command} -h").stdout
        assert f"Usage: shardkv {command}" in own
        assert "...\n" not in own.partition("Commands:")[2], "a summary is cut short"
    assert "...\n" not in overview.partition("Options:")[2], "a summary is cut short"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("scna T", "Did you mean 'scan'?"),
        ("get T -5 --stael", "--stael"),
        ("get T -x", "-x"),
        ("get", "Missing argument 'TABLE'"),
        ("scan T --limit", "requires an argument"),
        ("scan T --limit -1", "--limit"),
        ("status --timeout nan", "--timeout"),
        ("status --cluster nonsense", "nonsense"),
        ("update T k", "Say what to change"),
        ("table create T", "give a table's key"),
        ("table create T --hash id:text", "unknown type 'text'"),
        ("table create T --hash id:str --split-size big", "such as 64MB"),
        ("backup saved --rate fast", "such as 32MB/s"),
        ("rebalance throttle 1 5MB/h", "such as 32MB/s"),
        ("router", "either --zookeeper or --data"),
    ],
)
def test_bad_usage_gets_one_line(nowhere, command, message):
    assert message in nowhere.error(command)


def test_no_cluster_says_what_was_tried_and_how_to_start_one(nowhere):
    line = nowhere.error("get T k", exits=5)
    assert nowhere.environment["SHARDKV_CLUSTER"] in line
    assert "shardkv up" in line
