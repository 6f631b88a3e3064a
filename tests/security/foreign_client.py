"""What a client in any language does, with nothing but the stubs generated from kv.proto.

Arguments: an address and the authority's certificate. The token comes on stdin.
"""

import json
import sys
from pathlib import Path

import grpc
from kv_pb2 import GetRequest, PutRequest, ScanRequest, Value
from kv_pb2_grpc import KvStub

address, ca = sys.argv[1:]
credentials = grpc.composite_channel_credentials(
    grpc.ssl_channel_credentials(Path(ca).read_bytes()),
    grpc.access_token_call_credentials(sys.stdin.read()),
)
with grpc.secure_channel(address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
    kv, ada = KvStub(channel), Value(text="ada")
    for n in range(5):
        fields = {"user": ada, "n": Value(integer=n), "text": Value(text=f"post {n}")}
        kv.Put(PutRequest(table="posts", fields=fields))
    got = kv.Get(GetRequest(table="posts", key=[ada, Value(integer=3)])).row.fields["text"].text
    pages, cursor = [], ""
    while cursor or not pages:
        page = kv.Scan(ScanRequest(table="posts", prefix=[ada], limit=2, cursor=cursor))
        pages.append([row.fields["n"].integer for row in page.rows])
        cursor = page.cursor

assert not any(name.startswith("shardkv") for name in sys.modules)
print(json.dumps({"got": got, "pages": pages}))
