"""The metadata of a cluster in ZooKeeper, under the chroot, or under /shardkv if there is none.

    revision     the revision, and the keys that the last few changed. Every write sets it
    records/KEY  one znode for each record
    routers/     one ephemeral, sequential znode for each router. The lowest is the controller's

A write checks the version of `revision`, which is never deleted, and that the writer's own znode
still exists. Those two checks are all that safety rests on: kazoo's idea of its session, and any
reading, may be out of date.
"""

import logging
import math
import re
import secrets
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from kazoo.client import KazooClient
from kazoo.exceptions import (
    BadVersionError,
    KazooException,
    NoAuthError,
    NodeExistsError,
    NoNodeError,
    RolledBackError,
)
from kazoo.handlers.threading import KazooTimeoutError, SequentialThreadingHandler
from kazoo.security import OPEN_ACL_UNSAFE, make_digest_acl

from shardkv_net.credentials import read_authority, read_secret
from shardkv_proto.errors import Denied, Error, InvalidRequest
from shardkv_proto.records import FORMAT, Router, encode_record, open_record
from shardkv_router.metadata.store import Conflict, Election, Snapshot, StoreLost

SESSION_S = 4.0
ANSWER_WITHIN_S = 4.0
HISTORY_REVISIONS_MAX = 32
_NEW_CLIENT_PAUSE_S = 1.0
_HISTORY_KEYS_MAX = 500  # Besides those of the latest revision.
_READS_IN_FLIGHT_MAX = 100  # Past about 270, a disconnected kazoo blocks its caller.
_REQUEST_BYTES_MAX = 1_000_000  # Past its limit, ZooKeeper drops the connection without a word.
_OPERATION_BYTES = 50
_ROOT = re.compile(r"(/[\w-][\w.-]*)+", re.ASCII)
_ROOT_CHARACTERS_MAX = 100
_OURS = ("revision", "records", "routers")  # In the root, which may hold others' znodes too.


class _KazooLog(logging.LoggerAdapter[logging.Logger]):
    """kazoo warns of every attempt to reconnect, and says nowhere else why a handshake failed.

    The router reports an outage once, so only errors are passed on.
    """

    def __init__(self) -> None:
        super().__init__(logging.getLogger(f"{__name__}.kazoo"))
        self.tls_trouble = ""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if level >= logging.ERROR:
            super().log(level, msg, *args, **options)
        elif level == logging.WARNING and (found := re.search(r"\[SSL.*?\] ([^(]*)", str(args))):
            self.tls_trouble = f" (TLS: {found[1].strip()})"


class _Handler(SequentialThreadingHandler):  # type: ignore[misc]
    """Notices when a thread of kazoo's ends, as its connection's does with no descriptors left."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__()
        self.has_ended = False
        self.trouble = ""
        self._tls = tls

    def spawn(self, func: Callable[..., object], *args: object, **options: object) -> Any:
        def run() -> None:
            try:
                func(*args, **options)
            except Exception as error:  # noqa: BLE001 - The store reports it, and starts afresh.
                self.trouble = f" ({error})"
            finally:
                self.has_ended = True

        return super().spawn(run)

    def create_connection(self, *, hostname: str, **options: Any) -> Any:
        plain = super().create_connection(**options)
        return self._tls.wrap_socket(plain, server_hostname=hostname) if self._tls else plain


class _Stored(msgspec.Struct):
    format: int


class _Head(msgspec.Struct, frozen=True):
    revision: int = 0
    history: tuple[tuple[str, ...], ...] = ()  # The latest revision's keys come first.

    def changed_since(self, revision: int) -> set[str] | None:
        """None if that is further back than the history goes."""
        behind = self.revision - revision
        if behind > len(self.history):
            return None
        return {key for keys in self.history[:behind] for key in keys}

    def after(self, keys: tuple[str, ...]) -> "_Head":
        older = self.history[: HISTORY_REVISIONS_MAX - 1]
        while sum(map(len, older)) > _HISTORY_KEYS_MAX:
            older = older[:-1]
        return _Head(self.revision + 1, (keys, *older))


class ZooKeeperStore:
    def __init__(
        self, address: str, ca: Path | None = None, credentials: Path | None = None
    ) -> None:
        """`address` is HOST:PORT[,HOST:PORT...][/chroot]. It connects in the background.

        `ca` turns on TLS. With `credentials`, a file of USER:PASSWORD, no one else may use a znode.
        """
        login = _read_login(credentials) if credentials else None
        self._acl = [make_digest_acl(*login.split(":"), all=True)] if login else None
        self._log = _KazooLog()
        hosts, _, chroot = address.partition("/")
        self._root = "/" + (chroot.rstrip("/") or "shardkv")
        self._tls = _trusting(ca) if ca else None
        self._new_client = partial(
            KazooClient,
            hosts,
            timeout=SESSION_S,
            connection_retry={"max_tries": -1, "max_delay": 0.5},
            logger=self._log,
            auth_data=[("digest", login)] if login else None,
            default_acl=self._acl,
        )
        self.description = f"ZooKeeper at {hosts}{self._root}"
        self._name = secrets.token_hex(8)  # Finds our znode if the reply to its create is lost.
        self._prepared = False
        self._head, self._head_version = _Head(), 0
        self._routers: dict[str, Router] = {}
        self._overdue: Any = None
        self._wake: Callable[[], None] = lambda: None
        self._replace_at = 0.0
        try:
            if not _ROOT.fullmatch(self._root) or len(self._root) > _ROOT_CHARACTERS_MAX:
                raise ValueError(f"a chroot is a plain path, {_ROOT_CHARACTERS_MAX} long at most")
            self.client = self._start_client()
        except ValueError as error:
            raise InvalidRequest(f"{address!r} is not a ZooKeeper address: {error}") from None

    def watch(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def read(self, known: Snapshot) -> Snapshot:
        """Fetch what has changed, in rounds that each end by asking what has changed meanwhile."""
        with self._connection():
            revision = known.revision
            wanted: set[str] = set()
            fetched: dict[str, bytes] = {}
            while True:
                keys = [wanted.pop() for _ in range(min(len(wanted), _READS_IN_FLIGHT_MAX))]
                calls = [self.client.get_async(self._record_path(key)) for key in keys]
                head = self._read_head(at_least=revision)
                fetched.update(zip(keys, map(self._data, calls), strict=True))
                changed = head.changed_since(revision)
                if changed is None:
                    listed = self._wait(self.client.get_children_async(f"{self._root}/records"))
                    changed = {*listed, *known.records, *fetched}
                if not wanted and head.revision == revision:
                    return known if revision == known.revision else known.after(fetched, revision)
                revision = head.revision
                wanted |= changed

    def elect(self, candidate: Router) -> Election:
        with self._connection():
            names = self._candidates()
            if not any(name.startswith(self._name) for name in names):
                self._require_no_older(names)
                path, data = self._router_path(f"{self._name}-"), encode_record(candidate)
                self._wait(self.client.create_async(path, data, ephemeral=True, sequence=True))
                names = self._candidates()
            routers = {name: self._routers.get(name) or self._read_router(name) for name in names}
        self._routers = {name: router for name, router in routers.items() if router}
        first = next(iter(self._routers), "")
        term = first if first.startswith(self._name) else None
        return Election(tuple(self._routers.values()), term)

    def write(
        self, term: str, base: Snapshot, changes: Mapping[str, bytes], leap_to: int = 0
    ) -> Snapshot:
        with self._connection():
            if self._head.revision != base.revision:
                raise Conflict("the metadata has changed")
            transaction = self.client.transaction()
            transaction.check(self._router_path(term), 0)
            head = self._head.after(tuple(changes))
            if leap_to > head.revision:
                head = _Head(leap_to)
            if changes:
                path, data = f"{self._root}/revision", encode_record(head)
                transaction.set_data(path, data, self._head_version)
            else:
                transaction.check(f"{self._root}/revision", self._head_version)
            for key, data in changes.items():
                if data and key in base.records:
                    transaction.set_data(self._record_path(key), data)
                elif data:
                    transaction.create(self._record_path(key), data)
                elif key in base.records:
                    transaction.delete(self._record_path(key))
            results = self._commit(transaction)
        if not changes:
            return base
        self._head, self._head_version = head, results[1].version
        return base.after(changes, head.revision)

    def close(self) -> None:
        self._wake, self._replace_at = lambda: None, math.inf
        _end(self.client).join(SESSION_S / 2)

    def _start_client(self) -> KazooClient:
        client = self._new_client(handler=_Handler(self._tls))
        client.add_listener(self._notify)
        try:
            client.start_async()
        except (OSError, RuntimeError):  # No descriptor, or no thread.
            client.handler.stop()
            raise
        return client

    def _replace_client(self) -> None:
        """The old session may outlive it. Its znode stays ours until then, as in any outage."""
        if time.monotonic() >= self._replace_at:
            self._replace_at = time.monotonic() + _NEW_CLIENT_PAUSE_S
            with suppress(OSError, RuntimeError):  # What ended the old one may last a while yet.
                old, self.client, self._overdue = self.client, self._start_client(), None
                _end(old)

    def _commit(self, transaction: Any) -> list[Any]:
        size = sum(
            _OPERATION_BYTES + len(operation.path) + len(getattr(operation, "data", b""))
            for operation in transaction.operations
        )
        if size > _REQUEST_BYTES_MAX:
            raise Error(f"a write of {size:,} bytes is more than ZooKeeper takes")
        results: list[Any] = self._wait(transaction.commit_async())
        for result in results:  # Errors are returned, and the cause is the first of its kind.
            if isinstance(result, BadVersionError | NoNodeError | NodeExistsError):
                raise Conflict("the metadata has changed, or its controller has")
            if isinstance(result, Exception) and not isinstance(result, RolledBackError):
                raise result
        return results

    def _read_head(self, at_least: int) -> _Head:
        data, stat = self._wait(self.client.get_async(f"{self._root}/revision", self._notify))
        head = open_record("revision", data, _Head)
        if head.revision < at_least:
            raise StoreLost(
                f"{self.description} has gone back from revision {at_least} to {head.revision}"
            )
        self._head, self._head_version = head, stat.version
        return head

    def _candidates(self) -> list[str]:
        names = self._wait(self.client.get_children_async(f"{self._root}/routers", self._notify))
        return sorted(names, key=lambda name: name.partition("-")[2])

    def _require_no_older(self, names: list[str]) -> None:
        """A router that cannot read our znode would exit, and leave us to upgrade a live cluster.

        This is no cause to exit: the znode of one that was killed goes within seconds.
        """
        for name in names:
            data = self._data(self.client.get_async(self._router_path(name)))
            is_older = data and msgspec.json.decode(data, type=_Stored).format < FORMAT
            if is_older and (router := self._read_router(name)):
                raise StoreLost(
                    f"the router at {router.address} runs shardkv {router.version}, which is too "
                    "old to share the metadata: stop it, and this one will start"
                )

    def _read_router(self, name: str) -> Router | None:
        data = self._data(self.client.get_async(self._router_path(name)))
        if not data:
            return None
        return open_record(f"routers/{name}", data, Router)

    def _prepare(self) -> None:
        if not self._wait(self.client.exists_async(self._root)):
            # What lies above the root is shared, and would otherwise be closed like our own.
            parent = self._root.rpartition("/")[0] or "/"
            self._wait(self.client.ensure_path_async(parent, OPEN_ACL_UNSAFE))
        for folder in ("records", "routers"):
            self._wait(self.client.ensure_path_async(f"{self._root}/{folder}"))
        with suppress(NodeExistsError):
            self._wait(self.client.create_async(f"{self._root}/revision", encode_record(_Head())))
        if self._acl:
            self._protect(self._root)
        self._prepared = True

    def _protect(self, path: str) -> None:
        """Close znodes made without credentials. Parents go last, so a closed one is finished."""
        with suppress(NoNodeError):
            if self._wait(self.client.get_acls_async(path))[0] != self._acl:
                for child in self._wait(self.client.get_children_async(path)):
                    if path != self._root or child in _OURS:
                        self._protect(f"{path}/{child}")
                self._wait(self.client.set_acls_async(path, self._acl))

    @contextmanager
    def _connection(self) -> Iterator[None]:
        """Add no call to those that kazoo still holds: it would queue them without limit."""
        if self.client.handler.has_ended:
            trouble = self.client.handler.trouble
            self._replace_client()
            raise StoreLost(f"{self.description} does not answer{trouble}")
        if not self.client.connected or (self._overdue and not self._overdue.ready()):
            raise StoreLost(f"{self.description} does not answer{self._log.tls_trouble}")
        self._log.tls_trouble = ""
        try:
            if not self._prepared:
                self._prepare()
            yield
        except NoAuthError as error:
            raise Denied(
                f"{self.description} is closed to this router: "
                "give it the same --zookeeper-credentials as the others"
            ) from error
        except NoNodeError as error:
            raise StoreLost(f"the cluster's znodes are gone from {self.description}") from error
        except KazooException as error:
            raise StoreLost(f"{self.description} failed: {type(error).__name__}") from error

    def _wait(self, call: Any) -> Any:
        try:
            return call.get(timeout=ANSWER_WITHIN_S)
        except KazooTimeoutError as error:
            self._overdue = call
            raise StoreLost(f"{self.description} does not answer") from error

    def _data(self, call: Any) -> bytes:
        """The answer to a get, which is empty if there is no such znode."""
        try:
            return bytes(self._wait(call)[0])
        except NoNodeError:
            return b""

    def _notify(self, _event: object) -> None:
        self._wake()

    def _record_path(self, key: str) -> str:
        return f"{self._root}/records/{key}"

    def _router_path(self, name: str) -> str:
        return f"{self._root}/routers/{name}"


def _end(client: KazooClient) -> threading.Thread:
    """In the background, since kazoo's stop can hang."""

    def end_session() -> None:
        client.stop()
        client.close()

    ending = threading.Thread(target=end_session, daemon=True)
    ending.start()
    return ending


def _trusting(ca: Path) -> ssl.SSLContext:
    """One authority alone. kazoo's `use_ssl` would trust the system's as well."""
    read_authority(ca)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(ca)
    return context


def _read_login(path: Path) -> str:
    login = read_secret(path).strip()
    if not re.fullmatch(rb"[!-9;-~]+:[!-9;-~]+", login):
        raise InvalidRequest(f"{path} should hold USER:PASSWORD, in ASCII and with one colon")
    return login.decode()
