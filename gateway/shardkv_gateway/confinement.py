"""Holds a token that is limited to some tables to those tables.

Such a token gets a map of its own, in which there are no others. That is all that its clients are
sent, and all that the gRPC and DynamoDB APIs work from on its behalf, so a call that is added to
either is confined with no further code. Every request is also checked on its way to a node, since
a client can name any layout. Commands are checked by the router: see `shardkv_router.confinement`.

A limit goes by name, and a request by layout, so a rename must not slip between the two. A request
is passed on only if this server's map is as new as the rename that it quotes. After any later one,
the node finds that the request is behind, and turns it away.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import TypeAlias

from msgspec.structs import replace

from shardkv.internal.connection import Connection
from shardkv.internal.requests.runtime import Sender
from shardkv_gateway.recorder import Handle
from shardkv_gateway.tokens import Watch, in_name_of
from shardkv_net.commands import Call
from shardkv_net.feed import MapFeed
from shardkv_net.link import Respond
from shardkv_proto.access import Limit
from shardkv_proto.errors import UNDECODABLE, Error
from shardkv_proto.operations import Status
from shardkv_proto.records import Cluster, Node, Partition, Record, Table, Token, key_of
from shardkv_proto.requests import (
    Changes,
    CheckIndex,
    Commits,
    Flush,
    Gets,
    Now,
    Query,
    Reply,
    Request,
    Scan,
    Writes,
)
from shardkv_proto.transactions import decode_commit

CACHED_MAX = 64  # Tokens for which an API keeps what it has built on their connections.

# These touch only the table of the request's layout. Any other kind but `Commits` is refused.
OF_ONE_TABLE = frozenset({Gets, Writes, Scan, Query, Flush, CheckIndex, Now, Changes})

_Deny: TypeAlias = Callable[[Request, Respond, str], None]
_SendCommand: TypeAlias = Callable[[Call], Awaitable[bytes]]

_UNKNOWN = Reply(Status.RETRY, "the server has not heard of the table, or of its new name")
_RENAMED = Reply(Status.RETRY, "it has been renamed, which this client has not heard yet")
_FOREIGN = b"the transaction had a table that has been dropped, or that this token may not use"


class LimitedFeed(MapFeed):
    """A server's map, with only the tables of a limit, and the one called `shared`."""

    def __init__(self, whole: MapFeed, limit: Limit, shared: str) -> None:
        super().__init__()
        self.map.limit = limit
        self._whole, self._limit, self._shared = whole, limit, shared
        self._take(whole.map.encoded, [])
        whole.listeners.append(self._take)

    def stop(self) -> None:
        self._whole.listeners.remove(self._take)

    def wake(self) -> None:
        self._whole.wake()

    async def changed(self) -> None:
        await self._whole.changed()

    def clock_ms(self) -> int:
        return self._whole.clock_ms()

    def set_clock(self, clock_ms: int) -> None:
        self._whole.set_clock(clock_ms)

    def _take(self, changes: Mapping[str, bytes], records: list[Record]) -> None:
        whole, keys = self._whole.map, set(changes)
        for record in records:
            if isinstance(record, Table):  # Its partitions come and go with it.
                for each in (whole, self.map):
                    keys.update(key_of(partition) for partition in each.partitions_of(record))
        due = {key: whole.encoded[key] if self._shows(whole.record(key)) else b"" for key in keys}
        held = self.map.encoded
        self.publish(
            whole.revision, {k: data for k, data in due.items() if data != held.get(k, b"")}
        )

    def _shows(self, record: Record | None) -> bool:
        if isinstance(record, Partition):
            record = self._whole.map.table_of(record)
        if isinstance(record, Table):
            return record.name == self._shared or self._limit.covers(record.name)
        return isinstance(record, Cluster | Node)


class Confinement:
    """All that a server holds for one limited token."""

    def __init__(
        self, token: Token, whole: MapFeed, member: Connection, send: _SendCommand, shared: str
    ) -> None:
        assert token.limit
        self.feed = LimitedFeed(whole, token.limit, shared)
        self._token, self._whole, self._member, self._send = token, whole.map, member, send
        self._denied = Reply(Status.DENIED, token.limit.refusal("use that table"))

    @cached_property
    def connection(self) -> Connection:
        """For the calls that the server makes on the token's behalf."""
        network = self._member.dispatcher.network
        connection = Connection(
            self.feed,
            lambda node: _CheckedSender(self, network.sender_for(node)),
            lambda call: self._send(in_name_of(self._token, call)),
            network.timeout,
        )
        connection.dispatcher.network.is_frugal = network.is_frugal
        return connection

    def forward(self, handle: Handle, deny: _Deny, request: Request, respond: Respond) -> None:
        if (refusal := self._refusal(request)) is self._denied:
            deny(request, respond, self._denied.message)
        elif refusal:
            respond(refusal)
        elif type(request.body) is Changes:  # It may wait at the node, past a rename.
            handle(request, lambda reply: respond(self._refusal(request) or reply))
        elif type(request.body) is Commits:
            handle(request, lambda reply: respond(self._without_others(reply)))
        else:
            handle(request, respond)

    def _without_others(self, reply: Reply) -> Reply:
        """A request id may be that of a transaction that had further tables, and their rows."""
        details, shown = reply.details or {}, self.feed.map.table_with_id
        foreign = {slot for slot, each in details.items() if not all(map(shown, each.tables))}
        if not foreign:
            return reply
        statuses, values, versions = list(reply.statuses), list(reply.values), list(reply.versions)
        for slot in foreign:
            statuses[slot], values[slot], versions[slot] = Status.IN_DOUBT, _FOREIGN, 0
        kept = {slot: each for slot, each in details.items() if slot not in foreign}
        return replace(reply, statuses=statuses, values=values, versions=versions, details=kept)

    def _refusal(self, request: Request) -> Reply | None:
        if type(request.body) in OF_ONE_TABLE:
            return self._table_refusal(request.layout, request.renamed)
        if type(request.body) is Commits:
            refusals = (self._table_refusal(*each) for each in _layouts_in(request.body))
            return next(filter(None, refusals), None)
        return self._denied

    def _table_refusal(self, layout_id: int, renamed: int) -> Reply | None:
        if renamed > self._whole.revision:
            return _UNKNOWN
        if self.feed.map.layout(layout_id):
            return None
        if (layout := self._whole.layout(layout_id)) is None:
            return _UNKNOWN
        # After a swap, the client will find that the name is now another table's.
        return _RENAMED if renamed < layout.table.renamed.revision else self._denied


def _layouts_in(body: Commits) -> Iterator[tuple[int, int]]:
    """Each with the revision of its last rename, as the caller has it."""
    for encoded in body.commits:
        with suppress(*UNDECODABLE):  # The node has the same decoder, and refuses that one alone.
            commit = decode_commit(encoded)
            layouts = {id for id, _ in commit.writes} | {read.layout for read in commit.reads}
            if commit.request_id:
                layouts.add(commit.home_layout)
            yield from ((id, commit.renamed.get(id, 0)) for id in layouts)


def _deny(request: Request, respond: Respond, reason: str) -> None:
    respond(Reply(Status.DENIED, reason))


class _CheckedSender:
    def __init__(self, confinement: Confinement, sender: Sender) -> None:
        self._confinement, self._sender = confinement, sender

    def send(self, request: Request, respond: Respond) -> None:
        self._confinement.forward(self._sender.send, _deny, request, respond)

    def withdraw(self, request: Request) -> bool:
        return self._sender.withdraw(request)


class Confinements:
    """One for each limited token that has called, until it is revoked or expires."""

    def __init__(
        self, feed: MapFeed, member: Connection, send_command: _SendCommand, shared: str = ""
    ) -> None:
        """`shared` names a table that the server itself uses for every caller."""
        self._feed, self._member, self._send, self._shared = feed, member, send_command, shared
        self._open: dict[str, Confinement] = {}

    def of(self, token: Token) -> Confinement:
        if token.id not in self._open:
            self._open[token.id] = Confinement(
                token, self._feed, self._member, self._send, self._shared
            )
            Watch(self._feed, token, partial(self._forget, token.id))
        return self._open[token.id]

    async def close(self, error: Error) -> None:
        for confinement in list(self._open.values()):
            await confinement.connection.close(error)

    def _forget(self, id: str, reason: str) -> None:
        self._open.pop(id).feed.stop()
