"""Asking the nodes what they hold, and writing the rebuilt records into a store that has none."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from shardkv_net.credentials import Credentials
from shardkv_net.dialing import Untrusted
from shardkv_net.feed import introduce
from shardkv_net.wire import Broken
from shardkv_proto import __version__
from shardkv_proto.auditing import new_event
from shardkv_proto.cluster.audit import Caller, Details
from shardkv_proto.cluster.recovery import Recollection
from shardkv_proto.errors import ConditionFailed, Denied, InvalidRequest, Unavailable
from shardkv_proto.records import CLUSTER_KEY, Cluster, Node, Router, StorageId, decode_record
from shardkv_proto.reports.queries import Recollect
from shardkv_router.controller.edit import WRITE_BYTES_MAX
from shardkv_router.controller.trail import first_record
from shardkv_router.metadata.store import REBUILDING_KEY, MetadataStore, Snapshot, StoreLost
from shardkv_router.peers import Peers
from shardkv_router.recovery.rebuilding import Rebuilt, Summary, map_of, rebuild

ANSWER_WITHIN_S = 10.0
STORE_WITHIN_S = 8.0  # Longer than the session of a router that was killed.
_RETRY_PAUSE_S = 0.1
_FRAMING_BYTES = 200

_CANDIDATE = Router(address="shardkv recover metadata", peer_address="", version=__version__)


def recover(
    open_store: Callable[[], MetadataStore],
    addresses: Sequence[str],
    credentials: Credentials,
    without: Collection[str],
    approve: Callable[[Summary, str], None],
    operator: str,
) -> None:
    """`approve` is shown what will be written, and where, and raises to stop it."""

    def ask_nodes() -> Rebuilt:
        return rebuild(asyncio.run(_gather(addresses, credentials)), without)

    shown = ask_nodes().summary
    store = open_store()
    try:
        _get_elected(store)
        approve(shown, store.description)
        term, snapshot = _get_elected(store)
        rebuilt = ask_nodes()  # An operator may take long, and nodes may restart meanwhile.
        if rebuilt.summary != shown:
            raise ConditionFailed("what the nodes hold has changed; nothing was written")
        details: Details = {"without": ",".join(without)} if without else {}
        event = new_event(Caller(address=operator), "recover metadata", None, details)
        trail = first_record(replace(event, outcome="ok"), datetime.now(UTC), rebuilt.revision)
        rebuilt.records.update(trail)
        _write(store, term, snapshot, rebuilt)
    finally:
        store.close()


async def _gather(given: Sequence[str], credentials: Credentials) -> dict[StorageId, Recollection]:
    """Ask the nodes given, and then every other that the newest map names."""
    recollections: dict[StorageId, Recollection] = {}
    asked: set[str] = set()
    failures: list[str] = []
    clusters: dict[str, str] = {}

    async def ask(address: str) -> None:
        try:
            recollection = await _ask(address, credentials)
        except Unavailable as error:
            failures.append(f"{address} ({error})")
            return
        if CLUSTER_KEY not in recollection.records:
            failures.append(f"{address} (it is empty)")
            return
        cluster = decode_record(CLUSTER_KEY, recollection.records[CLUSTER_KEY])
        assert isinstance(cluster, Cluster)
        if address in given or cluster.id in clusters:  # Another's node may have an old address.
            clusters[cluster.id], recollections[recollection.node] = address, recollection

    addresses = set(given)
    while addresses:
        asked |= addresses
        await asyncio.gather(*map(ask, addresses))
        if not recollections:
            raise Unavailable(f"no node with data answered: {', '.join(sorted(failures))}")
        if len(clusters) > 1:
            raise InvalidRequest(
                f"the nodes at {' and '.join(clusters.values())} belong to different clusters"
            )
        nodes = map_of(max(recollections.values(), key=lambda each: each.revision)).nodes.values()
        unheard = (n for n in nodes if n.id not in recollections and n.state != "retired")
        addresses = {node.address for node in unheard} - asked
    return recollections


async def _ask(address: str, credentials: Credentials) -> Recollection:
    try:
        async with asyncio.timeout(ANSWER_WITHIN_S):
            introduction = await introduce(address, credentials)
            if introduction.from_router:
                raise Unavailable("it is a router, not a node")
            peer = introduction.peer_address
            node = Node(
                id="", name=address, zone="", address=address, peer_address=peer, version=""
            )
            return await Peers(credentials).query(node, Recollect(), Recollection)
    except Untrusted as error:
        raise Denied(f"{address}: {error}") from None
    except Broken as error:
        raise Unavailable(str(error)) from None
    except TimeoutError:
        raise Unavailable("no answer") from None


def _get_elected(store: MetadataStore) -> tuple[str, Snapshot]:
    """Be elected, as the only candidate, in a store whose contents nobody would miss."""
    deadline = time.monotonic() + STORE_WITHIN_S
    while True:
        try:
            snapshot = store.read(Snapshot())
            if CLUSTER_KEY in snapshot.records and any(
                key.startswith("table-") for key in snapshot.records
            ):
                raise ConditionFailed(
                    f"{store.description} holds a cluster with tables; recover into an empty store"
                )
            election = store.elect(_CANDIDATE)
            if election.term and len(election.routers) == 1:
                if store.read(snapshot).revision == snapshot.revision:
                    return election.term, snapshot
            elif time.monotonic() > deadline:
                others = ", ".join(r.address for r in election.routers if r != _CANDIDATE)
                raise ConditionFailed(f"stop every router first; {others} is still running")
        except StoreLost as error:
            if time.monotonic() > deadline:
                raise Unavailable(str(error)) from error
        time.sleep(_RETRY_PAUSE_S)


def _write(store: MetadataStore, term: str, snapshot: Snapshot, rebuilt: Rebuilt) -> None:
    """Between the first write and the last the store is marked, and no router will start on it."""
    records = dict(rebuilt.records)
    last = {CLUSTER_KEY: records.pop(CLUSTER_KEY), REBUILDING_KEY: b""}
    snapshot = store.write(term, snapshot, {REBUILDING_KEY: b"{}"} | _gone(snapshot, [CLUSTER_KEY]))
    changes = _gone(snapshot, snapshot.records.keys() - {REBUILDING_KEY}) | records
    batch: dict[str, bytes] = {}
    size = 0
    for key, data in changes.items():
        if data != snapshot.records.get(key, b""):
            batch[key], size = data, size + len(data) + _FRAMING_BYTES
        if size > WRITE_BYTES_MAX:
            snapshot, batch, size = store.write(term, snapshot, batch), {}, 0
    snapshot = store.write(term, snapshot, batch)
    store.write(term, snapshot, last, leap_to=rebuilt.revision)


def _gone(snapshot: Snapshot, keys: Collection[str]) -> dict[str, bytes]:
    return {key: b"" for key in keys if key in snapshot.records}
