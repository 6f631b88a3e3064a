"""Swift's proxy, account, container and object servers in one process, with one copy of the data.

`tests.swift` runs it, in a folder. It prints its port, and ends when its standard input does.
"""

import logging
import os
import sys
from pathlib import Path

import eventlet
import eventlet.hubs
import eventlet.wsgi
from swift.common import utils, wsgi
from swift.common.ring import RingBuilder

PROXY = """\
[DEFAULT]
swift_dir = {folder}
log_level = WARNING
[pipeline:main]
pipeline = catch_errors gatekeeper listing_formats s3api tempauth slo proxy-server
[app:proxy-server]
use = egg:swift#proxy
account_autocreate = true
node_timeout = 120
conn_timeout = 120
[filter:catch_errors]
use = egg:swift#catch_errors
[filter:gatekeeper]
use = egg:swift#gatekeeper
[filter:listing_formats]
use = egg:swift#listing_formats
[filter:s3api]
use = egg:swift#s3api
[filter:slo]
use = egg:swift#slo
[filter:tempauth]
use = egg:swift#tempauth
user_test_owner = the-owners-secret .admin
user_test_stranger = the-strangers-secret
"""


class NoCache:
    """Swift's authentication insists on a memcached client, of which S3 requests need nothing."""

    def get(self, *_, **__):
        return None

    set = delete = get


def serve(app, listener):
    log = logging.getLogger("requests")
    eventlet.spawn(eventlet.wsgi.server, listener, app, log, protocol=wsgi.SwiftHttpProtocol)


def main(folder):
    utils.HASH_PATH_SUFFIX = b"tests"
    utils.ThreadSafeSysLogHandler = lambda *_, **__: logging.StreamHandler()  # Not to the system.
    utils.eventlet_monkey_patch()
    from swift.account.server import AccountController
    from swift.container.server import ContainerController
    from swift.obj.server import ObjectController

    (folder / "disk").mkdir()
    settings = {
        "swift_dir": str(folder),
        "devices": str(folder),
        "mount_check": "false",
        "log_level": "WARNING",
        "log_requests": "false",
        # Otherwise a busy machine would leave a listing to an updater, and none runs here.
        **dict.fromkeys(["container_update_timeout", "node_timeout", "conn_timeout"], "120"),
    }
    servers = {
        "account": AccountController,
        "container": ContainerController,
        "object": ObjectController,
    }
    for kind, server in servers.items():
        listener, ring = eventlet.listen(("127.0.0.1", 0)), RingBuilder(2, 1, 0)
        ip, port = listener.getsockname()
        ring.add_dev(
            {"region": 1, "zone": 1, "ip": ip, "port": port, "device": "disk", "weight": 1}
        )
        ring.rebalance()
        ring.get_ring().save(str(folder / f"{kind}.ring.gz"))
        serve(server(settings), listener)
    (folder / "proxy.conf").write_text(PROXY.format(folder=folder))
    listener = eventlet.listen(("127.0.0.1", 0))
    proxy = wsgi.loadapp(str(folder / "proxy.conf"), allow_modify_pipeline=False)
    serve(lambda request, respond: proxy(request | {"swift.cache": NoCache()}, respond), listener)
    print(listener.getsockname()[1], flush=True)
    eventlet.hubs.trampoline(sys.stdin, read=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
