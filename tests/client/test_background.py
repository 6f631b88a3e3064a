"""The thread that works for blocking clients, and the turns that it gives to their threads."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from unittest.mock import patch

import pytest

from shardkv.internal.drivers import background
from shardkv.internal.drivers.background import Parked


def test_answered_threads_have_all_run_before_the_loop_goes_on(monkeypatch):
    monkeypatch.setattr(background, "TURNS_SECONDS_MAX", 60)
    shared = background.shared()
    parked = [Parked(shared) for _ in range(8)]

    async def answer():
        for number, each in enumerate(parked):
            each.set_result(number)
        await asyncio.sleep(0)
        return [each.done() for each in parked]

    with ThreadPoolExecutor(len(parked)) as pool:
        results = pool.map(Parked.wait, parked)
        assert shared.run(answer()) == [True] * len(parked)
        assert list(results) == list(range(len(parked)))


def test_a_thread_that_has_left_keeps_no_other_from_its_answer():
    shared = background.shared()
    left, waiting = Parked(shared), Parked(shared)
    shared.post(lambda: [each.set_result("answer") for each in (left, waiting)])
    assert waiting.wait() == "answer"


def test_ctrl_c_stops_the_work():
    stopped = threading.Event()

    async def work():
        try:
            while True:  # A signal that comes just before the caller waits does not end its wait.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                await asyncio.sleep(0.01)
        finally:
            stopped.set()

    def interrupt_once(*_):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            background.shared().run(work())
        assert stopped.wait(60)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_ctrl_c_while_a_thread_passes_the_turn_on_loses_no_answer():
    shared = background.shared()
    interrupted, waiting = Parked(shared), Parked(shared)

    def interrupt(frame, event, _):  # Python handles a signal as a call into C returns.
        if event == "c_return" and frame.f_code.co_name == "wake_next":
            raise KeyboardInterrupt

    with patch.object(background, "TURNS_SECONDS_MAX", 0.2):
        shared.post(lambda: [each.set_result("answer") for each in (interrupted, waiting)])
        sys.setprofile(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                interrupted.wait()
        finally:
            sys.setprofile(None)
        assert waiting.lock.acquire(timeout=60)


def test_work_sees_the_context_of_its_own_caller():
    """A `progress` callback runs there, and may log with the caller's request or user."""
    shared, user = background.shared(), ContextVar("user", default="nobody")

    async def whose():
        return user.get()

    def ask(name):
        user.set(name)
        return {shared.run(whose()) for _ in range(20)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, "abcd")) == [{name} for name in "abcd"]
