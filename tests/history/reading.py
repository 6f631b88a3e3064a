"""What the tests of snapshots and feeds share."""

from shardkv import HistoryGone
from tests.waiting import wait_until


def summary(changes):
    return [(change.kind, change.key, change.old, change.new) for change in changes]


def rows_by_key(table, **options):
    return {tuple(table.schema.key_of(row)): row for row in table.scan(**options)}


def replay(mirror, changes):
    """Each change must begin where the last one to its row ended."""
    for change in changes:
        assert mirror.pop(change.key, None) == change.old
        if change.new is not None:
            mirror[change.key] = change.new
    return mirror


def take(feed, count):
    return [next(feed) for _ in range(count)]


def until_trimmed(table, key, version):
    """Returns the error that a read at the version then meets."""

    def refusal():
        try:
            table.get(key, at=version)
        except HistoryGone as error:
            return error

    return wait_until(refusal)
