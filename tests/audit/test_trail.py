"""The trail as the controller keeps it, with no cluster."""

from datetime import UTC, datetime, timedelta
from itertools import count
from typing import get_args

import msgspec
import pytest
from msgspec.structs import replace

from shardkv_proto import access, admin
from shardkv_proto.auditing import deletion_event, ended, event_of
from shardkv_proto.cluster.audit import Caller
from shardkv_proto.cluster.backups import Origin
from shardkv_proto.encoding.schema import Schema
from shardkv_router.controller import trail
from tests.router.rig import HASHED, Rig

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


class Audited(Rig):
    def __init__(self):
        super().__init__()
        self.time, self.ids = NOON, map(str, count())
        for name, role in {"root": "admin", "app": "write", "job": "write"}.items():
            self.execute(admin.CreateToken(name, role, access.digest_of(name)))
        self.execute(admin.CreateToken("team", "admin", access.digest_of("team"), tables=("t",)))

    def give(self, command, who="root", id=None):
        ticket = self.core.submit(command)
        caller = Caller(who, "10.0.0.9", id or next(self.ids))
        self.core.audit(ticket, caller, self.now, self.time)

    def do(self, command, **options):
        self.give(command, **options)
        return self.settle()

    def deletion(self, who, table="t", id=None):
        return deletion_event(Caller(who, "", id or next(self.ids)), table, False)

    def tell(self, *events):
        for event in events:
            self.give(admin.RecordEvent(event))
        return self.settle()

    @property
    def entries(self):
        return trail.entries_in(self.records, admin.GetAudit())

    @property
    def story(self):
        return [(e.who, e.action, e.table, e.outcome) for e in self.entries]


@pytest.fixture
def rig():
    return Audited()


def test_an_entry_is_written_with_its_change_and_once_whoever_gets_the_retry(rig):
    command = admin.CreateTable("t", HASHED, "token", replicas=2)
    rig.give(command, id="once")
    rig.step()
    assert "t" in rig.map.tables
    assert rig.story == [("root", "create table", "t", "started")]
    rig.elect()
    rig.time += timedelta(seconds=5)
    rig.do(command, id="once")
    assert rig.do(command, id="once") == []
    (entry,) = rig.entries
    assert (entry.outcome, entry.time, entry.role) == ("ok", NOON, "admin")
    assert entry.details == {"key": "id:str", "replicas": 2}
    assert not any(key.startswith("audit") for key in rig.map.encoded)


def test_a_write_that_was_lost_leaves_one_entry(rig):
    rig.give(admin.SetPolicy("auto"))
    assert rig.core.decide()
    rig.core.reload(rig.revision, rig.records)
    rig.settle()
    assert rig.story == [("root", "set policy", None, "ok")]


def test_an_id_that_is_used_again_hides_nothing(rig):
    for policy in ("auto", "manual", "auto"):
        rig.do(admin.SetPolicy(policy), id="same")
    assert [entry.details["policy"] for entry in rig.entries] == ["auto", "manual", "auto"]

    event = rig.deletion("app")
    rig.tell(replace(event, outcome="denied"))
    rig.tell(event, event, event)
    assert rig.story[3:] == [("app", "delete range", "t", "started")]
    rig.tell(ended(event, 7, False), event)
    rig.time += trail.RETRIES_WITHIN * 2
    rig.tell(event)
    assert [entry.outcome for entry in rig.entries[3:]] == ["ok", "started", "started"]


def test_noise_displaces_only_itself(rig, monkeypatch):
    monkeypatch.setattr(trail, "ENTRIES_MAX", dict.fromkeys(trail.ENTRIES_MAX, 12))
    rig.do(admin.CreateTable("t", HASHED, "token"))
    rig.do(admin.SetHistory(rig.map.table("t").id, 60_000))
    rig.tell(rig.deletion("job"), rig.deletion("app", "victim"))
    rig.tell(ended(rig.deletion("app"), 5_000, is_whole=True))
    kept = rig.entries
    for number in range(30):
        rig.time += timedelta(minutes=1)
        rig.tell(*(ended(rig.deletion("app"), 1, is_whole=False) for _ in range(3)))
        rig.tell(replace(rig.deletion("app", f"t{number}"), outcome="denied"))
        rig.do(admin.CreateTable("t", HASHED, f"again {number}"))
        rig.do(admin.SetHistory(rig.map.table("t").id, 61_000 + number), who="team")
    assert rig.entries[:5] == kept
    assert len(rig.entries) <= 2 + 3 * 12 + 2  # Three share a write.


def test_denials_are_recorded_only_so_often(rig):
    denials = [replace(rig.deletion("app"), outcome="denied") for _ in range(50)]
    writes = [write for denial in denials for write in rig.tell(denial)]
    assert len(writes) == len(rig.entries) == trail.DENIALS_A_MINUTE_MAX


def test_every_change_is_audited_but_what_clients_do_by_themselves():
    spared = {
        command.__name__
        for command in get_args(admin.AnyCommand)
        if not issubclass(command, admin.Question)
        and command.is_audited is not admin.Command.is_audited
    }
    assert spared == {"PutHold", "ReleaseHold", "ReportDeletion", "ReportRepair"}
    assert admin.Verify(repair=True).is_audited
    assert not admin.Verify().is_audited
    assert not admin.SetPolicy().is_audited


def test_no_key_or_secret_reaches_an_entry(rig):
    class PolishTable(admin.Command[None], frozen=True):
        table: int
        rounds: int
        password: str
        key: bytes

    table, ranged = rig.create().table, Schema.parse(range="id:str")
    secret, digest = b"secret", access.digest_of("secret")
    events = [
        event_of(command, Caller("root"), rig.map)
        for command in (
            PolishTable(table.id, 3, "secret", secret),
            admin.CreateTable("u", ranged, "secret", split_at=(secret,), tags={"a": "secret"}),
            admin.CreateTable("u", HASHED, "x", origin=Origin(table, (secret,), (), 0)),
            admin.SplitPartition("t", secret),
            admin.SaltKey("t", secret, 4, "secret"),
            admin.RekeyTable("t", ranged, "secret", split_at=(secret,)),
            admin.CreateToken("new", "read", digest),
            admin.RevokeToken(access.id_of(access.digest_of("app"))),
        )
    ]
    text = msgspec.json.encode(events)
    for leak in (secret, b"c2VjcmV0", digest[:8].encode(), access.digest_of("app")[:8].encode()):
        assert leak not in text
    assert [(e.action, e.table, e.details) for e in (events[0], events[2], events[-1])] == [
        ("polish table", "t", {"rounds": 3}),
        ("restore table", "u", {"key": "id:str", "from": "t"}),
        ("revoke token", None, {"name": "app"}),
    ]
