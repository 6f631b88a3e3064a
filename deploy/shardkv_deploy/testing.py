"""Throwaway clusters for tests.

with temporary_cluster() as cluster, cluster.connect() as db:
    ...
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardkv_deploy.local import Arguments, LocalCluster


@contextmanager
def temporary_cluster(
    nodes: int = 3,
    routers: int = 1,
    zookeeper: str | None = None,
    *,
    zones: Sequence[str] = (),
    arguments: Arguments | None = None,
    secure: bool = False,
    dashboards: bool = False,
) -> Iterator[LocalCluster]:
    """A healthy cluster on free ports. Its processes and data go when the block ends.

    `zookeeper` is `HOSTS[/chroot]`, and every cluster needs a chroot of its own. With `secure` it
    has TLS and tokens, and `connect` uses the admin's.
    """
    cluster = LocalCluster(tempfile.mkdtemp(prefix="shardkv-"), arguments=arguments)
    # The guard's input closes however this process ends, even by SIGKILL.
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _GUARD, str(cluster.directory)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as guard:
        try:
            cluster.up(
                port=0,
                nodes=nodes,
                routers=routers,
                zookeeper=zookeeper,
                zones=zones,
                secure=secure,
                dashboards=dashboards,
            )
            yield cluster
        finally:
            destroy(cluster)
            guard.kill()


def destroy(cluster: LocalCluster) -> None:
    """Kill a cluster's processes and delete its directory."""
    if cluster.exists:
        cluster.down(kill=True)
    cluster.ports.release()
    shutil.rmtree(cluster.directory)


_GUARD = """
import sys
sys.stdin.read()
from shardkv_deploy.testing import LocalCluster, destroy
destroy(LocalCluster(sys.argv[1]))
"""
