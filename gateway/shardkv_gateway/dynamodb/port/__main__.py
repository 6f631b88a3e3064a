"""The process that serves a router's DynamoDB port. Only `supervisor` runs it."""

import gc
import os
import signal
import sys
from contextlib import suppress
from threading import Thread

import msgspec

from shardkv_gateway.dynamodb.port.child import Counts, Options
from shardkv_gateway.logs import daemon_log


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the router, which then stops us.
    options, counts = msgspec.json.decode(sys.argv[1], type=Options), Counts()
    Thread(target=_answer_router, args=[counts], daemon=True).start()
    with daemon_log(options.log_level):
        import uvloop

        from shardkv_gateway.dynamodb.port.serving import serve

        gc.freeze()
        gc.set_threshold(20_000)  # Calls make many objects and few cycles.
        uvloop.run(serve(options, counts))


def _answer_router(counts: Counts) -> None:
    """In a thread, so that the router's end is ours even while we import, or decode a request."""
    with suppress(OSError), open(0, "rb", buffering=0) as questions, open(1, "wb") as answers:
        for _ in questions:
            answers.write(msgspec.json.encode(counts) + b"\n")
            answers.flush()
    os._exit(0)


main()
