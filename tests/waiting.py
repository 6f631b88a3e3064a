import time


def wait_until(predicate, timeout=60):
    """Return the predicate's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(
                f"{predicate.__qualname__} still gives {result!r} after {timeout} s"
            )
        time.sleep(0.05)
    return result
