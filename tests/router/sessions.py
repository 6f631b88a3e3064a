import socket
from contextlib import closing

from kazoo.client import KazooClient


def expire(client, hosts):
    """End the session of a client of the test's own from outside, by joining it and closing it."""
    with (
        socket.socket() as refusing,
        closing(KazooClient(hosts, client_id=client.client_id)) as twin,
    ):
        refusing.bind(("127.0.0.1", 0))
        client.set_hosts(f"127.0.0.1:{refusing.getsockname()[1]}")  # Or it could take it back.
        twin.start()
        twin.stop()
        client.set_hosts(hosts)
