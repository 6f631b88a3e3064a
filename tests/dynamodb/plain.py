"""Tables and items in plain Python values, over boto3's client."""

from contextlib import contextmanager
from functools import partial

import pytest
from boto3.dynamodb.types import TypeDeserializer, TypeSerializer
from botocore.exceptions import ClientError

_ITEMS = ("Item", "Key", "ExpressionAttributeValues", "ExclusiveStartKey")


def wire(item):
    return {name: TypeSerializer().serialize(value) for name, value in item.items()}


def plain(item):
    return {name: TypeDeserializer().deserialize(value) for name, value in item.items()}


def key_schema(hashed, ordered=""):
    pairs = [(n, "HASH") for n in hashed.split()] + [(n, "RANGE") for n in ordered.split()]
    return [{"AttributeName": name, "KeyType": kind} for name, kind in pairs]


def attributes(**types):
    return [{"AttributeName": name, "AttributeType": kind} for name, kind in types.items()]


def index(name, hashed, ordered="", projection="ALL", *included):
    shown = {"ProjectionType": projection} | ({"NonKeyAttributes": included} if included else {})
    return {"IndexName": name, "KeySchema": key_schema(hashed, ordered), "Projection": shown}


def definition(name, ordered="", types=None, **options):
    return {
        "TableName": name,
        "KeySchema": key_schema("pk", ordered),
        "AttributeDefinitions": attributes(pk="S", **types or {}),
        "BillingMode": "PAY_PER_REQUEST",
    } | options


class Table:
    """Any call of the client, with the table's name filled in and its items serialized."""

    def __init__(self, client, name):
        self.client, self.name = client, name

    @classmethod
    def create(cls, client, name, *key, **options):
        client.create_table(**definition(name, *key, **options))
        return cls(client, name)

    def __getattr__(self, operation):
        return partial(self._call, operation)

    def _call(self, operation, **request):
        return getattr(self.client, operation)(**self.request(**request))

    def request(self, values=None, **request):
        """`values` has the placeholders, without their colons."""
        if values:
            request["ExpressionAttributeValues"] = {f":{n}": each for n, each in values.items()}
        items = {member: wire(request[member]) for member in _ITEMS if member in request}
        return {"TableName": self.name, **request, **items}

    def get(self, pk, **key):
        reply = self.get_item(Key={"pk": pk, **key})
        return plain(reply["Item"]) if "Item" in reply else None

    def fill(self, items):
        puts = [{"PutRequest": {"Item": wire(item)}} for item in items]
        for first in range(0, len(puts), 25):
            reply = self.client.batch_write_item(RequestItems={self.name: puts[first : first + 25]})
            assert reply["UnprocessedItems"] == {}

    def pages(self, operation, **request):
        paginator = self.client.get_paginator(operation)
        return list(paginator.paginate(**self.request(**request)))

    def read(self, operation, **request):
        return [plain(item) for page in self.pages(operation, **request) for item in page["Items"]]

    def described(self):
        return self.describe_table()["Table"]


@contextmanager
def refused(message, kind="ValidationException"):
    with pytest.raises(ClientError) as caught:
        yield caught
    error = caught.value.response["Error"]
    assert error["Code"] == kind, error
    assert message in error["Message"]
