from contextlib import closing

from kazoo.client import KazooClient


def expire(hosts, session):
    """End a session of the test's own from outside, by joining it and closing it."""
    with closing(twin := KazooClient(hosts, client_id=session)):
        twin.start()
        twin.stop()
