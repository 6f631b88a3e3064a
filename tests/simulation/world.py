"""Virtual time, and a network that loses, delays, repeats, reorders and is cut one way."""

import heapq
from collections import Counter
from itertools import count
from random import Random

ROUTERS = "routers"  # One end of every link to the routing tier.


class SimulationFailure(Exception):
    """A promise was broken."""


class World:
    def __init__(self, seed, trace=False):
        self.random = Random(seed)
        self.now = 0.0
        self.marks = Counter()  # What happened, so that tests can tell that it did.
        self.trace = trace
        self.cuts = set()  # (from, to)
        self.clock_errors_ms = Counter()  # By host. They outlast a restart.
        self.loss = self.repeats = self.stragglers = 0.0
        self._events = []
        self._order = count()

    def mark(self, what, detail=""):
        self.marks[what] += 1
        if self.trace:
            print(f"{self.now:9.4f} {what} {detail}")

    def after(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def run_until(self, moment):
        events = self._events
        while events and events[0][0] <= moment:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = moment

    def spawn(self, steps):
        """Run a generator that yields how long to sleep."""
        if (delay := next(steps, None)) is not None:
            self.after(delay, self.spawn, steps)

    def chance(self, probability):
        return self.random.random() < probability

    def latency(self):
        if self.chance(self.stragglers):
            return self.random.expovariate(1 / 0.6)
        return self.random.uniform(0.0002, 0.004)

    def send(self, source, target, action, *arguments, repeatable=True):
        if (source, target) in self.cuts or self.chance(self.loss):
            return
        self.after(self.latency(), action, *arguments)
        if repeatable and self.chance(self.repeats):
            self.after(self.latency(), action, *arguments)


class Process:
    """Something that can be paused, and whose pending work dies with it."""

    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.life = 0
        self.running = False
        self._paused_until = 0.0

    @property
    def is_paused(self):
        return self._paused_until > self.world.now

    def pause(self, seconds):
        self._paused_until = self.world.now + seconds

    def resume(self):
        self._paused_until = 0.0

    def later(self, delay, action, *arguments):
        self.world.after(delay, self._run, self.life, action, arguments)

    def deliver(self, action, *arguments):
        self._run(self.life, action, arguments)

    def _run(self, life, action, arguments):
        if life != self.life or not self.running:
            return
        if (wait := self._paused_until - self.world.now) > 0:
            wait += self.world.random.uniform(0, 0.002)
            self.world.after(wait, self._run, life, action, arguments)
        else:
            action(*arguments)
            self.settle()

    def settle(self):
        """Carry out what the last event caused."""

    def crash(self):
        self.life += 1
        self.running = False
        self.resume()
