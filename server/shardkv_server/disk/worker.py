"""A thread for the loop to hand blocking calls to, at a fraction of an executor's cost for each."""

import asyncio
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import TypeAlias

Ended: TypeAlias = Callable[[Exception | None], None]  # Called on the loop, with any error.


class Worker:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], None], Ended] | None] = SimpleQueue()
        self._thread = Thread(target=self._work, name=name)
        self._thread.start()

    def run(self, job: Callable[[], None], ended: Ended) -> None:
        self._jobs.put((job, ended))

    def close(self) -> None:
        """Waits for the job that is under way."""
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        for job, ended in iter(self._jobs.get, None):
            try:
                job()
            except Exception as error:  # noqa: BLE001 - It is for `ended` to judge.
                self._loop.call_soon_threadsafe(ended, error)
            else:
                self._loop.call_soon_threadsafe(ended, None)
            del job, ended  # They may hold megabytes.
