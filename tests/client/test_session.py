"""What a server holds for one stream, whatever its client asks."""

import asyncio

import pytest

from shardkv.internal.link import Outbox
from shardkv.internal.serving.session import SERVER_BYTES_MAX, STREAM_BYTES_MAX, Budget, Session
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

    async def write(self, encoded):
        message = pb.Replies.FromString(encoded)
        if message.replies:
            await self.reading.wait()
        self.answered += [reply.id for reply in message.replies]


async def serve(clients, budget):
    """Answer every read with a full batch, for as long as any is taken."""
    taken = []

    def handle(request, respond):
        taken.append(request.id)
        asyncio.get_running_loop().call_soon(respond, pb.Reply(values=[bytes(BATCH_BYTES_MAX)]))

    tasks = [asyncio.create_task(Session(client, handle, budget).run("")) for client in clients]
    for _ in range(READS):
        await asyncio.sleep(0)
    return taken, tasks


@pytest.mark.parametrize("kind", ["gets", "scan", "query"])
async def test_small_reads_with_large_replies_are_taken_a_few_at_a_time(kind):
    client = SlowClient([pb.Request(id=n, **{kind: {}}) for n in range(READS)])
    taken, (running,) = await serve([client], Budget())
    assert len(taken) == STREAM_BYTES_MAX // BATCH_BYTES_MAX < READS

    client.reading.set()
    await running
    assert client.answered == list(range(READS))


async def test_streams_share_one_bound_and_none_is_shut_out():
    budget, reads = Budget(), [pb.Request(id=n, scan={}) for n in range(READS)]
    taken, stalled = await serve([SlowClient(reads) for _ in range(20)], budget)
    assert len(taken) <= SERVER_BYTES_MAX // BATCH_BYTES_MAX + 20

    latecomer = SlowClient(reads)
    latecomer.reading.set()
    _, (running,) = await serve([latecomer], budget)
    await running
    assert latecomer.answered == list(range(READS))

    for task in stalled:
        task.cancel()
    await asyncio.wait(stalled)
    assert budget.held_bytes == 0


@pytest.mark.parametrize(
    ("whole", "field", "item", "text"),
    [(pb.Requests, "requests", pb.Request, "node"), (pb.Replies, "replies", pb.Reply, "message")],
)
async def test_an_outbox_frames_items_as_protobuf_does(whole, field, item, text):
    sizes = [0, *range(124, 128), *range(16_379, 16_383), 1 << 21]  # Where a length grows a byte.
    items, outbox = [item(**{text: "x" * size}) for size in sizes], Outbox()
    held_bytes = sum(outbox.put(key, each) for key, each in enumerate(items))
    taken = await outbox.take()
    assert (taken, len(taken)) == (whole(**{field: items}).SerializeToString(), held_bytes)
