"""One partition on the real replication layer, with a dictionary for its state machine.

The script is the controller, the network and the clock. Disks and messages take no time. Entry 7
of epoch 1 is written `7@1`. Appends with no entries, and messages that repeat one, are left out.
"""

from collections import deque
from random import Random

from msgspec import Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from shardkv_proto import records
from shardkv_proto.cluster.control import Propose, Resign
from shardkv_proto.reports.queries import COMPLETE
from shardkv_server.core.replication.copy import Copy, CopyProgress, StatePage
from shardkv_server.core.replication.messages import Ack, Append, Chunk, Fetch, Prepare, Promise
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.replication.shared import Shared
from shardkv_server.core.runtime import TICK_S, Runtime, ticks
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.prefetch import Prefetcher
from shardkv_server.core.storage.store import Span, Store
from shardkv_server.core.storage.tallies import Tally
from shardkv_server.core.storage.wal import WriteAheadLog
from tests.simulation.disks import MemoryDisk

PAGE_KEYS = 2


def names(entries):
    return " ".join(f"{entry.index}@{entry.epoch}" for entry in entries)


class Dictionary:
    """An entry is `key=value`."""

    is_ready = True

    def __init__(self, store, keys, say):
        self._store, self._keys, self._say = store, keys, say

    def get(self, key):
        return (self._store.get(self._keys[0] + key.encode()) or b"nothing").decode()

    def apply(self, entries):
        self._say(f"commits {names(entries)}")
        for key, value in (entry.payload.split(b"=") for entry in entries if entry.payload):
            self._store.put(self._keys[0] + key, value)

    def needs_for_page(self, cursor, bytes_max):
        return ()

    def read_page(self, cursor, bytes_max):
        start, end = self._keys
        items, rest = self._store.page(Span(max(cursor, start), end, items_max=PAGE_KEYS))
        return StatePage(encode(items), 0, rest if rest < end else sections.END)

    def write_page(self, data):
        for key, value in decode(data):
            self._store.put(key, value)

    def digest(self):
        return Tally()

    def reset(self):
        """It keeps nothing but its keys."""

    def progress(self):
        return Struct()


class Host:
    """As much of a node as one replica needs."""

    def __init__(self, name, record, clock, events):
        self.name, self._events = name, events
        self.runtime, self._disk = Runtime(name, clock, Random(name)), MemoryDisk()
        self._store = store = Store(self._disk)
        store.tallies.settle(sections.FIRST, sections.END, Tally())  # As the first scrub would.
        self._wal = WriteAheadLog(store)
        shared = Shared(self.runtime, store, self._wal, RangeDeletions(store), Prefetcher())
        shared.is_registered = True
        keys = sections.ROWS.between(record.layout, record.start, record.end)
        self.machine = Dictionary(store, keys, self.say)
        progress = CopyProgress(1, COMPLETE if name in record.founders else "absent")
        self.copy = Copy(shared, record, progress, self.machine)
        store.tallies.track(*(bound for keys in self.copy.ranges.values() for bound in keys))
        self.replica = Replica(self.copy, restarted=False)
        self.request = None
        self._seen = self._facts()

    @property
    def primary(self):
        role = self.replica.role
        return role if isinstance(role, Primary) and role.has_taken_over else None

    @property
    def entries(self):
        return self.copy.log.between(self.copy.log.base_index, self.copy.log.last_index)

    def say(self, what):
        self._events.append(f"{self.name} {what}")

    def step(self):
        """Act, sync and checkpoint until it is at rest. Returns its messages, and their targets."""
        while self.runtime.woken or self.runtime.deferred:
            self.runtime.begin_turn()
            self.runtime.woken.clear()
            self.request = self.replica.advance()
            self._tell_news()
            if self._wal.has_work:
                self._wal.begin_sync({self.copy.record.id: self.copy})
                self._wal.finish_sync({self.copy.record.id: self.copy})
            if self._store.checkpoint_is_due:
                self._disk.commit(self._store.begin_checkpoint())
                self._store.finish_checkpoint()
        sent, self.runtime.effects.messages = self.runtime.effects.messages, {}
        return [(to, message) for to, messages in sent.items() for message in messages]

    def _facts(self):
        return self.entries, self.copy.progress.state, self.primary, self.request

    def _tell_news(self):
        (entries, state, primary, request), self._seen = self._seen, self._facts()
        if lost := [entry for entry in entries if entry not in self.entries]:
            self.say(f"cuts {names(lost)} from its log")
        for entry in self.entries:
            if entry not in entries:
                self.say(f"logs {names([entry])} {entry.payload.decode() or '(empty)'}")
        if state != self.copy.progress.state:
            self.say("is complete" if self.copy.is_complete else f"is {self.copy.progress.state}")
        if primary is not self.primary:
            self.say("has taken over" if self.primary else "steps down")
        match self.request if self.request != request else None:
            case Propose(in_sync=members):
                self.say(f"proposes the in-sync set {' '.join(members)}")
            case Resign(reason=reason):
                self.say(f"offers to resign: {reason}")


class Stage:
    def __init__(self):
        self._hosts, self._nodes, self._events = {}, {}, []
        self._cuts, self._said, self._ticks = set(), set(), 0

    def now(self):
        return self._ticks * TICK_S

    def run(self, command, *arguments):
        """Returns the events that follow."""
        getattr(self, command)(*arguments)
        self._settle()
        events, self._events[:] = [*self._events], []
        return events

    # The controller.

    def cluster(self, *members):
        """The first leads, and has taken over."""
        self._record = records.Partition(
            id=1,
            layout=1,
            version=1,
            epoch=1,
            primary=members[0],
            copies=len(members),
            replicas=members,
            in_sync=members,
            founders=members,
        )
        for name in members:
            self._start(name)
        self._settle()
        self.wait("0.1")
        self._events[:] = [f"{members[0]} leads epoch 1, and all have committed its empty 1@1"]

    def add(self, name):
        """A replica with no copy."""
        self._publish(replicas=(*self._record.replicas, name))
        self._start(name)

    def appoint(self, primary, *others):
        """In a new epoch, with these in sync."""
        self._publish(primary=primary, epoch=self._record.epoch + 1, in_sync=(primary, *others))

    def accept(self):
        """The primary's proposal."""
        self._publish(in_sync=self._hosts[self._record.primary].request.in_sync)

    # Clients.

    def put(self, name, pair):
        host = self._hosts[name]

        def done(committed):
            host.say(f"answers that {pair} is {'stored' if committed else 'in doubt'}")

        if host.primary.blocker():
            host.say(f"refuses {pair}, which could not commit")
        else:
            host.primary.append(pair.encode(), done)

    def get(self, name, key):
        host = self._hosts[name]
        if not host.primary:
            host.say("refuses to read: it has not taken over")
        elif host.primary.was_primary_at(self.now()):
            host.say(f"reads {key}={host.machine.get(key)} under its leases")
        else:
            host.say("refuses to read: a lease has run out")

    def logs(self):
        for host in self._hosts.values():
            host.say(f"has {names(host.entries)}, committed through {host.copy.progress.commit}")

    # Faults, and time.

    def cut(self, one, other):
        self._cuts.add(frozenset([one, other]))

    def isolate(self, name):
        """From the other replicas, and from the controller."""
        for other in (*self._hosts, "controller"):
            self.cut(name, other)

    def down(self, name):
        """The controller gives it up."""
        self._nodes[name] = replace(self._nodes[name], state="down")

    def kill(self, name):
        del self._hosts[name]
        self.down(name)

    def heal(self):
        self._cuts.clear()
        self._nodes.update({n: replace(self._nodes[n], state="up") for n in self._hosts})
        self._publish()

    def wait(self, seconds):
        for tick in range(1, ticks(float(seconds)) + 1):
            self._ticks += 1
            count = len(self._events)
            for host in self._hosts.values():
                host.runtime.ticks += 1
                host.replica.role.tick()
                host.copy.wake()
            self._settle()
            if len(self._events) > count:
                self._events.insert(count, f"after {tick * TICK_S * 1000:.0f} ms:")

    def _start(self, name):
        self._nodes[name] = records.Node(
            id=name, name=name, zone="", address="", peer_address="", version=""
        )
        self._hosts[name] = Host(name, self._record, self, self._events)
        self._hosts[name].runtime.map.nodes = self._nodes

    def _publish(self, **changes):
        version = self._record.version + bool(changes)
        self._record = replace(self._record, version=version, **changes)
        for name, host in self._hosts.items():
            if {name, "controller"} not in self._cuts:
                host.replica.on_record(self._record)

    def _settle(self):
        flying = deque((n, *sent) for n, host in self._hosts.items() for sent in host.step())
        while flying:
            sender, to, message = flying.popleft()
            arrives = to in self._hosts and {sender, to} not in self._cuts
            what = self._describe(message)
            if what and (isinstance(message, Append | Fetch) or self._is_news(sender, to, what)):
                self._events.append(f"{sender} -> {to} {what}{'' if arrives else ' (lost)'}")
            if arrives:
                self._hosts[to].replica.receive(sender, message)
                flying.extend((to, *sent) for sent in self._hosts[to].step())

    def _is_news(self, *said):
        is_news = said not in self._said
        self._said.add(said)
        return is_news

    def _describe(self, message):
        match message:
            case Append() if message.entries:
                return f"append {names(message.entries)}"
            case Ack() if message.resend_after is not None:
                return f"ack: that does not fit, resend after {message.resend_after}"
            case Ack():
                return f"ack {message.synced}"
            case Prepare():
                return f"prepare epoch {message.epoch}"
            case Promise(last=(epoch, index)):
                sent = f", and here is {names(message.entries)}" if message.entries else ""
                return f"promise: my log ends at {index}@{epoch}{sent}"
            case Fetch():
                return "fetch what comes next" if message.cursor is None else "fetch"
            case Chunk():
                keys = [key[sections.PREFIX_BYTES :].decode() for key, _ in decode(message.page)]
                return f"chunk as of {message.commit}: {' '.join(keys)}"
        return ""
