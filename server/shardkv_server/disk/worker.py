"""A thread for the loop to hand blocking calls to, at a fraction of an executor's cost for each."""

import asyncio
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread


class Worker:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], None], asyncio.Future[None]] | None] = (
            SimpleQueue()
        )
        self._thread = Thread(target=self._work, name=name)
        self._thread.start()

    def run(self, job: Callable[[], None]) -> asyncio.Future[None]:
        done = self._loop.create_future()
        self._jobs.put((job, done))
        return done

    def close(self) -> None:
        """Waits for the job that is under way."""
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        for job, done in iter(self._jobs.get, None):
            try:
                job()
            except Exception as error:  # noqa: BLE001 - It is raised where the job is awaited.
                self._loop.call_soon_threadsafe(_finish, done, error)
            else:
                self._loop.call_soon_threadsafe(_finish, done, None)
            del job  # It may hold megabytes.


def _finish(done: asyncio.Future[None], error: Exception | None) -> None:
    if done.cancelled():
        return
    if error:
        done.set_exception(error)
    else:
        done.set_result(None)
