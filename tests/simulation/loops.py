"""The event loop that the client's core is given: virtual time, and no thread."""


class Cancelled(BaseException):
    pass


class Timer:
    def __init__(self, callback):
        self._callback = callback

    def cancel(self):
        self._callback = None

    def fire(self):
        if self._callback:
            self._callback()


class Future:
    def __init__(self, loop):
        self._loop, self._callbacks = loop, []
        self._is_done, self._result, self._error = False, None, None

    def __await__(self):
        if not self._is_done:
            yield self
        return self.result()

    def when_done(self, callback):
        if self._is_done:
            self._loop.call_soon(callback)
        else:
            self._callbacks.append(callback)

    def done(self):
        return self._is_done

    def result(self):
        if self._error:
            raise self._error
        return self._result

    def set_result(self, result):
        assert not self._is_done
        self._is_done, self._result = True, result
        for callback in self._callbacks:
            self._loop.call_soon(callback)

    def cancel(self):
        if self._is_done:
            return False
        self._error = Cancelled()
        self.set_result(None)
        return True

    def cancelled(self):
        return self._error is not None


class Task(Future):
    """An exception that ends one ends the run, since the core's errors travel as results."""

    def __init__(self, loop, work):
        super().__init__(loop)
        self._work = work
        loop.call_soon(self._step)

    def cancel(self):
        self._work.close()
        return super().cancel()

    def _step(self):
        if self._is_done:
            return
        try:
            self._work.send(None).when_done(self._step)
        except StopIteration as stop:
            self.set_result(stop.value)


class Loop:
    def __init__(self, process):
        self._process = process

    def time(self):
        return self._process.world.now

    def call_soon(self, callback):
        return self.call_later(0, callback)

    def call_later(self, seconds, callback):
        timer = Timer(callback)
        self._process.later(seconds, timer.fire)
        return timer

    def create_future(self):
        return Future(self)

    def create_task(self, work):
        return Task(self, work)
