import json
import signal
from datetime import UTC, datetime, timedelta
from subprocess import PIPE

import pytest

from shardkv import InvalidRequest
from shardkv_cli.moments import parse_moment
from shardkv_proto.encoding.versions import describe_version
from tests.cli.running import Shell


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)


@pytest.fixture
def table(db, name):
    return db.create_table(name, range="id:int", split_at=[2])


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("5m", timedelta(minutes=5)),
        ("1h30m ago", timedelta(minutes=90)),
        ("2024-05-31T09:00:00+02:00", datetime(2024, 5, 31, 7, tzinfo=UTC)),
        ("2024-05-31 09:00", datetime(2024, 5, 31, 9, tzinfo=UTC)),
        ("1717138800000000", 1717138800000000),
    ],
)
def test_times_as_people_write_them(text, moment):
    assert parse_moment(text) == moment


@pytest.mark.parametrize("text", ["", "5", "never", "yesterday", "09:00", "1717138800", "9" * 30])
def test_what_is_no_time(text):
    with pytest.raises(InvalidRequest, match="is not a time"):
        parse_moment(text)


def test_get_scan_export_and_backup_read_the_past(sh, db, table, name, tmp_path):
    rows = [{"id": id} for id in range(4)]
    version = max(map(table.put, rows))
    table.delete_range(everything=True)
    for at in (version, describe_version(version)):
        assert sh.json(f"get T 1 --at {at}") == {"id": 1}
        assert sh.rows(f"scan T --at {at}") == sh.rows(f"export T --at {at}") == rows
    cursor = sh.run(f"scan T --at {version} --limit 1").stderr.split()[-1]
    assert sh.rows(f"scan T --cursor {cursor}") == rows[1:]
    assert describe_version(version) in sh.run(f"backup {tmp_path} --at {version}").stderr
    sh.run(f"restore {tmp_path} --as {name}_2")
    assert sh.rows(f"export {name}_2") == rows
    for command in ("get T 1 --at", "scan T --at", "export T --at", "changes T --since"):
        assert "the earliest time" in sh.error(f"{command} 1h", exits=9)
        assert "in the future" in sh.error(f"{command} 2999-01-01")
        assert "is not a time" in sh.error(f"{command} 5")


def test_a_query_of_the_past_says_why_it_is_refused(sh, table):
    table.create_index("by_n", on="n:int", scope="local")
    assert "indexes have no history" in sh.error("query T by_n --at 5m")


def test_an_export_is_one_instant(sh, table, monkeypatch):
    rows = [{"id": id, "text": "x" * 300_000} for id in range(2, 20)]  # Several pages.
    table.put_many(rows)

    def delete_all_after_the_first(items, advance):
        yield next(items)
        table.delete_range(everything=True)
        yield from items

    monkeypatch.setattr("shardkv_cli.commands.transfer._reporting", delete_all_after_the_first)
    assert sh.rows("export T") == rows


def test_changes_goes_on_from_the_cursor_that_it_prints(sh, table):
    cursor = sh.run("changes T").stderr.split()[-1]
    table.put({"id": 1, "text": "a"})
    version = table.put({"id": 1, "text": "\x1b[2J"})
    inserted, updated = sh.rows(f"changes T --since {cursor}")
    assert sh.rows(f"changes T --since {inserted['cursor']}") == [updated]
    assert updated | {"cursor": None, "time": None} == {
        "table": table.name,
        "key": {"id": 1},
        "kind": "update",
        "old": {"id": 1, "text": "a"},
        "new": {"id": 1, "text": "\x1b[2J"},
        "expires_at": None,
        "version": version,
        "time": None,
        "ends_version": True,
        "cursor": None,
    }
    screen = sh.on_terminal(f"changes T --since {cursor}")
    assert f'update  {table.name} (1)  text: "a" -> "\\u001b[2J"\n' in screen
    assert "malformed" in sh.error(f"changes T --since {cursor[:-2]}")


def test_following_flushes_and_gives_its_cursor_on_ctrl_c(sh, table):
    command = f"changes T --follow --since {table.changes().cursor}"
    with sh.spawn(command, stdout=PIPE, stderr=PIPE, text=True) as following:
        try:
            table.put({"id": 1})
            assert json.loads(following.stdout.readline())["new"] == {"id": 1}
        finally:
            following.send_signal(signal.SIGINT)
        cursor = following.stderr.read().splitlines()[0].split()[-1]
    assert following.returncode == 130
    table.put({"id": 2})
    assert [change["key"] for change in sh.rows(f"changes T --since {cursor}")] == [{"id": 2}]
