"""The audit trail, as private records: `audit-REVISION-N` is an entry that this revision added.

An entry is written with the first change that its command makes, or before it, and is rewritten
with the outcome. The event's id makes a retry find its entry, whichever controller gets it.

Each kind of entry has a room of its own, so what any token can cause never displaces what an admin
did. In a full room, the caller that has the most entries loses one.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Literal, TypeAlias, TypeVar

from msgspec.structs import asdict, replace

from shardkv_proto.admin import GetAudit
from shardkv_proto.auditing import DELETE_RANGE, OTHER_TABLES
from shardkv_proto.cluster.audit import AuditEntry, Event
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import PlanInfo
from shardkv_proto.encoding.versions import version_at
from shardkv_proto.errors import Error, OutcomeUnknown
from shardkv_proto.records import encode_record, open_record
from shardkv_router.controller.edit import Edit

_E = TypeVar("_E", bound=Event)
_Room: TypeAlias = Literal["admins", "limited admins", "applications", "failures"]

ENTRIES_MAX: dict[_Room, int] = {
    "admins": 3_000,
    "limited admins": 2_000,
    "applications": 2_000,
    "failures": 1_000,
}
DENIALS_A_MINUTE_MAX = 20  # Of one caller. Each costs a write, and needs no right to cause.
RETRIES_WITHIN = timedelta(minutes=10)  # Later, the same id is taken for another action.

_PREFIX = "audit-"
_MINUTE = timedelta(minutes=1)


class Trail:
    """It knows only what has been committed, so a lost write is simply decided again."""

    def __init__(self, cluster_map: ClusterMap) -> None:
        self._map = cluster_map
        self._entries: dict[str, AuditEntry] = {}
        self._rooms: dict[_Room, dict[str, AuditEntry]] = {room: {} for room in ENTRIES_MAX}
        self._keys: dict[str, str] = {}  # Of the latest entry with each id.

    def learn(self, changes: Mapping[str, bytes]) -> None:
        for key in _in_order(changes):
            if old := self._entries.pop(key, None):
                del self._rooms[_room_of(old)][key]
                if self._keys.get(old.id) == key:
                    del self._keys[old.id]
            if data := changes[key]:
                entry = self._entries[key] = open_record(key, data, AuditEntry)
                self._rooms[_room_of(entry)][key], self._keys[entry.id] = entry, key

    def entry(self, event: Event, time: datetime) -> AuditEntry:
        tokens = (token for token in self._map.tokens.values() if not token.revoked_at)
        if token := next((token for token in tokens if token.name == event.who), None):
            return AuditEntry(
                **asdict(event), time=time, role=token.role, limited=bool(token.tables)
            )
        return AuditEntry(**asdict(event), time=time)

    def put(self, edit: Edit, entry: AuditEntry, *, acts: bool = False) -> None:
        """Add an entry, or bring its outcome up to date. `acts` says that it changes something now.

        What has succeeded stays so, and if it acts once more, that is another entry.
        """
        key = self._key_of(entry)
        known = self._entries.get(key)
        if known is None or (known.outcome == "ok" and acts):
            if entry.outcome == "denied" and self._is_denied_often(entry):
                return
            key = f"{_PREFIX}{self._map.revision + 1}-{len(edit.changes)}"
        elif known.outcome in ("ok", entry.outcome) or entry.outcome == "denied":
            return
        else:
            entry = replace(known, outcome=entry.outcome, details=known.details | entry.details)
        self._make_room(edit, _room_of(entry), key)
        subject = f"{entry.action} {entry.table}" if entry.table else entry.action
        edit.put_private(key, entry, f"audit: {subject}, by {entry.who}: {entry.outcome}")

    def _make_room(self, edit: Edit, kind: _Room, key: str) -> None:
        """Entries that share a write may overfill a room a little. Then two go for the next."""
        room = self._rooms[kind]
        excess = len(room) + (key not in room) - ENTRIES_MAX[kind]
        for _ in range(min(excess, 2)):
            if others := {k: room[k] for k in room if k != key and k not in edit.changes}:
                edit.delete_private(_least_missed(others), "")

    def _key_of(self, entry: AuditEntry) -> str:
        known = self._entries.get(key := self._keys.get(entry.id, ""))
        return key if known and abs(entry.time - known.time) <= RETRIES_WITHIN else ""

    def _is_denied_often(self, entry: AuditEntry) -> bool:
        recent = sum(
            each.who == entry.who
            and each.outcome == "denied"
            and abs(entry.time - each.time) < _MINUTE
            for each in self._rooms["failures"].values()
        )
        return recent >= DENIALS_A_MINUTE_MAX


def with_answer(event: _E, answer: object) -> _E:
    """The answer is None while there is none. An error's text is left out: it may quote a key."""
    if answer is None or isinstance(answer, OutcomeUnknown):
        return event
    if isinstance(answer, Error):
        return replace(event, outcome="failed")
    plan = {"plan": answer.id} if isinstance(answer, PlanInfo) else {}
    return replace(event, outcome="ok", details=event.details | plan)


def entries_in(records: Mapping[str, bytes], wanted: GetAudit) -> list[AuditEntry]:
    """A rename belongs to both names, and so does a clone."""
    entries = (open_record(key, records[key], AuditEntry) for key in _in_order(records))
    return [
        entry
        for entry in entries
        if version_at(entry.time) >= wanted.since_us
        and wanted.table in (None, entry.table, *map(entry.details.get, OTHER_TABLES))
    ]


def first_record(event: Event, time: datetime, revision: int) -> dict[str, bytes]:
    """For metadata that is rebuilt: the entry that its trail begins with."""
    return {f"{_PREFIX}{revision}-0": encode_record(AuditEntry(**asdict(event), time=time))}


def _in_order(keys: Iterable[str]) -> list[str]:
    return sorted((key for key in keys if key.startswith(_PREFIX)), key=_place)


def _place(key: str) -> tuple[int, int]:
    _, revision, number = key.split("-")
    return int(revision), int(number)


def _room_of(entry: AuditEntry) -> _Room:
    if entry.outcome in ("failed", "denied"):
        return "failures"
    if entry.action == DELETE_RANGE or entry.role not in ("admin", ""):
        return "applications"
    return "limited admins" if entry.limited else "admins"


def _least_missed(entries: Mapping[str, AuditEntry]) -> str:
    """The busiest caller's oldest entry of what it does most, so noise hides none of the rest."""
    ((who, _),) = Counter(entry.who for entry in entries.values()).most_common(1)
    theirs = {key: _deed(entry) for key, entry in entries.items() if entry.who == who}
    counts = Counter(theirs.values())
    most = max(counts.values())
    return min((key for key, deed in theirs.items() if counts[deed] == most), key=_place)


def _deed(entry: AuditEntry) -> tuple[object, ...]:
    """A job's one deletion of all rows, or one that stopped part-way, is not its usual run."""
    return entry.action, entry.table, entry.outcome, *sorted(entry.details)
