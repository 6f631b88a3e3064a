"""The entries of the audit trail. The controller keeps each as a record outside the map."""

from datetime import datetime
from typing import Literal, TypeAlias

from msgspec import Struct

# "started" is all that is known of what is still under way, or whose end was never heard of.
Outcome: TypeAlias = Literal["started", "ok", "failed", "denied"]
Details: TypeAlias = dict[str, str | int | bool]


class Caller(Struct, frozen=True):
    token: str = ""  # Its name. Empty if the cluster checks none.
    address: str = ""  # The IP address that it connected from.
    id: str = ""  # Of what it asks for: its own choice, and the same on every retry.

    @property
    def who(self) -> str:
        return self.token or self.address


class Event(Struct, frozen=True, kw_only=True):
    id: str  # Events that share one tell of the same action.
    who: str  # The token's name, or with no tokens the address.
    address: str
    action: str
    table: str | None
    outcome: Outcome = "started"
    details: Details = {}


class AuditEntry(Event, frozen=True, kw_only=True):
    time: datetime  # When it began, in cluster time.
    role: str = ""  # That the token had then,
    limited: bool = False  # and whether it was limited to some tables.
