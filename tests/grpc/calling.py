"""What a caller writes for itself on top of the generated stubs. It knows nothing of the client."""

import grpc
import pytest

from shardkv_proto.v1 import kv_pb2 as kv

DIRECT = [("grpc.enable_http_proxy", 0)]


def value(plain):
    match plain:
        case kv.Value():
            return plain
        case None:
            return kv.Value()
        case list():
            return kv.Value(list=kv.List(items=map(value, plain)))
        case set():
            return kv.Value(set=kv.List(items=map(value, plain)))
        case dict():
            return kv.Value(mapping=kv.Fields(fields=fields(plain)))
    kinds = {bool: "boolean", int: "integer", float: "real", str: "text", bytes: "binary"}
    return kv.Value(**{kinds[type(plain)]: plain})


def fields(row):
    return {name: value(each) for name, each in row.items()}


def values(*plain):
    return list(map(value, plain))


def plain(message):
    if isinstance(message, kv.Row | kv.Fields):
        return {name: plain(each) for name, each in message.fields.items()}
    match kind := message.WhichOneof("kind"):
        case None:
            return None
        case "list":
            return list(map(plain, message.list.items))
        case "set":
            return set(map(plain, message.set.items))
        case "mapping":
            return plain(message.mapping)
    return getattr(message, kind)


def where(field, operator, right, /, **more):
    return kv.Where(field=field, operator=operator, value=value(right), **more)


def action(operator, field, right):
    return kv.Action(field=field, operator=operator, value=value(right))


def path(*steps):
    return kv.Path(steps=[{"name" if isinstance(step, str) else "index": step} for step in steps])


def put(table, row, **options):
    return kv.PutRequest(table=table, fields=fields(row), **options)


def update(table, key, *actions, **options):
    return kv.UpdateRequest(table=table, key=values(key), actions=actions, **options)


def delete(table, key, **options):
    return kv.DeleteRequest(table=table, key=values(key), **options)


def get(table, key, **options):
    return kv.GetRequest(table=table, key=values(key), **options)


def get_many(table, keys, **options):
    return kv.GetManyRequest(table=table, keys=[{"values": values(key)} for key in keys], **options)


def writes(*requests):
    return [{type(each).__name__.removesuffix("Request").lower(): each} for each in requests]


def batch(*requests):
    return kv.WriteManyRequest(writes=writes(*requests))


def store(stub, table, rows):
    outcomes = stub.WriteMany(batch(*(put(table, row) for row in rows))).outcomes
    assert not any(outcome.HasField("failure") for outcome in outcomes)


def row_at(stub, table, key, **options):
    reply = stub.Get(get(table, key, **options))
    return plain(reply.row) if reply.HasField("row") else None


def pages(method, request):
    while True:
        yield (reply := method(request))
        if not reply.cursor:
            return
        request.cursor = reply.cursor


def ids(*replies):
    return [row.fields["id"].integer for reply in replies for row in reply.rows]


def failure_in(error):
    trailer = dict(error.trailing_metadata())["grpc-status-details-bin"]
    details = kv.StatusDetails.FromString(trailer)
    assert (details.code, details.message) == (error.code().value[0], error.details())
    return details.details[0].failure


def refused(code, method, request, **options):
    """The failure of a call, which may be a stream."""
    with pytest.raises(grpc.RpcError) as raised:
        if isinstance(reply := method(request, **options), grpc.Call):
            list(reply)
    assert raised.value.code().name == code, raised.value.details()
    return failure_in(raised.value)


def invalid(method, request):
    failure = refused("INVALID_ARGUMENT", method, request)
    assert failure.kind == kv.Failure.INVALID_REQUEST
    return failure.message
