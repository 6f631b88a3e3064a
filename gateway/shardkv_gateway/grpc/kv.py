"""The Kv service: the handler of each of its methods."""

from shardkv.internal.connection import Connection
from shardkv_gateway.grpc.calls import Method
from shardkv_gateway.grpc.history import History
from shardkv_gateway.grpc.reads import Reads
from shardkv_gateway.grpc.transactions import Transactions
from shardkv_gateway.grpc.writes import Writes
from shardkv_gateway.recorder import Recorder
from shardkv_proto.v1 import kv_pb2 as kv


def kv_methods(connection: Connection, recorder: Recorder) -> dict[str, Method]:
    """By their paths. `shardkv_proto.access` has the role that each needs."""
    reads, history = Reads(connection), History(connection)
    writes, transactions = Writes(connection, recorder), Transactions(connection)
    handlers: dict[str, Method] = {
        "Get": reads.get,
        "GetMany": reads.get_many,
        "Scan": reads.scan,
        "Count": reads.count,
        "Query": reads.query,
        "QueryCount": reads.query_count,
        "Snapshot": history.snapshot,
        "HoldSnapshot": history.hold_snapshot,
        "Changes": history.changes,
        "Put": writes.put,
        "Update": writes.update,
        "Delete": writes.delete,
        "WriteMany": writes.write_many,
        "DeleteRange": writes.delete_range,
        "NewRequestIds": writes.new_request_ids,
        "Transact": transactions.transact,
        "NewTransactionId": transactions.new_transaction_id,
        "Settle": transactions.settle,
    }
    service = kv.DESCRIPTOR.services_by_name["Kv"]
    return {f"/{service.full_name}/{each.name}": handlers[each.name] for each in service.methods}
