"""What a server holds for one stream, whatever its client asks."""

import asyncio

import pytest

from shardkv.internal.serving.session import HELD_BYTES_MAX, OPEN_READS_MAX, Session
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.v1 import cluster_pb2 as pb

READS = 100


class SlowClient:
    """Sends all its requests in one message, and takes no reply until it is `reading`."""

    def __init__(self, requests):
        self.reading = asyncio.Event()
        self.answered = []
        self._messages = [pb.Requests(requests=requests)]

    async def read(self):
        return self._messages.pop() if self._messages else None

    async def write(self, message):
        if message.replies:
            await self.reading.wait()
        self.answered += [reply.id for reply in message.replies]


@pytest.mark.parametrize("kind", ["gets", "scan", "query"])
async def test_small_reads_with_large_replies_are_taken_a_few_at_a_time(kind):
    client = SlowClient([pb.Request(id=n, **{kind: {}}) for n in range(READS)])
    taken = []

    def handle(request, respond):
        taken.append(request.id)
        asyncio.get_running_loop().call_soon(respond, pb.Reply(values=[bytes(BATCH_BYTES_MAX)]))

    running = asyncio.create_task(Session(client, handle).run(""))
    for _ in range(READS):
        await asyncio.sleep(0)
    assert 0 < len(taken) <= OPEN_READS_MAX + HELD_BYTES_MAX // BATCH_BYTES_MAX < READS

    client.reading.set()
    await running
    assert client.answered == list(range(READS))
