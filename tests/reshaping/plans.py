"""Running plans, with work going on meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from tests.waiting import wait_until


def carry_out(sh, command, exits=0):
    plan = sh.json(command)
    assert plan["state"] == "proposed"
    sh.run(f"rebalance approve {plan['id']} --wait", exits=exits)
    return sh.json(f"rebalance show {plan['id']}")


def begin_slowly(sh, command):
    """Returns the plan's id, once it has copied a part of the table."""
    id = sh.json(command)["id"]
    sh.run(f"rebalance approve {id} --rate 10kB/s")
    wait_until(lambda: sh.json(f"rebalance show {id}")["progress"]["copied_bytes"])
    shown = sh.json(f"rebalance show {id}")
    assert shown["state"] == "running"
    assert shown["progress"]["copied_bytes"] < shown["forecast"]["moved_bytes"]
    return id


def finish(sh, id, exits=0):
    sh.run(f"rebalance approve {id} --rate 100MB/s --wait", exits=exits)
    return sh.json(f"rebalance show {id}")


def kill_and_restart(cluster, name):
    cluster.kill(name)
    cluster.start(name)
    cluster.wait_healthy()


@contextmanager
def meanwhile(*steps):
    """Call each with 0, 1, 2 and so on, in a thread of its own, until the block has ended."""
    ended = threading.Event()

    def repeat(step):
        for number in count():
            is_last = ended.wait(0.005)
            step(number)
            if is_last:
                return

    with ThreadPoolExecutor(len(steps)) as pool:
        runs = [pool.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            ended.set()
    for run in runs:
        run.result()
