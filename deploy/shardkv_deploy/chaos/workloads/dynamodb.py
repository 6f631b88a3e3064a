"""Callers use the DynamoDB API, at any router, and follow the table's stream as they go.

Each item's history must be linearizable, no transaction may be seen in part, and the stream must
have every write once and in order. Every write gives its item a serial that no other does.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException
from random import Random
from typing import Any, Literal, NamedTuple

from shardkv import Database, Error, OutcomeUnknown, Table, Unavailable
from shardkv_deploy.chaos.linearizability import Operation, Undecided, find_violation
from shardkv_deploy.chaos.workloads.base import Caller, Workload, complain

KEYS = 6
PAIR = ("left", "right")  # The keys that transactions write together.
SHARES = {"get": 6, "put": 2, "swap": 3, "delete": 1, "write pair": 1, "read pair": 1, "follow": 2}
OPEN_WRITES_MAX = 6  # As in `registers`.
ABSENT = 0
PATIENT_S, HASTY_S = 30.0, 0.7
_NOT_APPLIED = ("ServiceUnavailable", "ThrottlingException", "TransactionCanceledException")


class Call(NamedTuple):
    """Its result is the serial that it found."""

    kind: Literal["get", "put", "swap", "delete"]
    serial: int = ABSENT
    expected: int = ABSENT  # By a swap.


class ItemModel:
    initial = ABSENT

    def only_reads(self, operation: Operation[Call, int]) -> bool:
        call, found = operation.call, operation.result
        return call.kind == "get" or (call.kind == "swap" and found not in (None, call.expected))

    def step(self, state: int, operation: Operation[Call, int]) -> int | None:
        call = operation.call
        if operation.result not in (None, state):
            return None
        is_idle = call.kind == "get" or (call.kind == "swap" and state != call.expected)
        return state if is_idle else call.serial


class Record(NamedTuple):
    number: int
    key: str
    old: int
    new: int


class Refused(Error):
    def __init__(self, kind: str, body: dict[str, Any]) -> None:
        super().__init__(f"{kind}: {body}")
        self.kind, self.body = kind, body


class Endpoint(NamedTuple):
    """Unlike an SDK, it never sends a call again."""

    address: str
    timeout_s: float = PATIENT_S

    def call(self, operation: str, **request: Any) -> Any:
        with closing(HTTPConnection(self.address, timeout=self.timeout_s)) as connection:
            try:
                connection.connect()
            except OSError as error:
                raise Unavailable(str(error)) from None
            try:
                target = {"X-Amz-Target": f"DynamoDB_20120810.{operation}"}
                connection.request("POST", "/", json.dumps(request).encode(), target)
                response = connection.getresponse()
                body = json.loads(response.read())
            except (OSError, HTTPException) as error:
                raise OutcomeUnknown(str(error)) from None
        if response.status == 200:
            return body
        if (kind := body["__type"].rpartition("#")[2]) in _NOT_APPLIED:
            raise Unavailable(str(body))
        raise OutcomeUnknown(str(body)) if response.status == 500 else Refused(kind, body)


class DynamoDb(Workload):
    def create(self, db: Database) -> Table:
        self._addresses = [each.dynamodb.removeprefix("http://") for each in db.status().routers]
        self._keys = list(range(KEYS))
        self._open_writes: Counter[int] = Counter()
        self._seen: dict[int, int] = {}
        self._iterators: dict[tuple[str, str], str] = {}  # By reader and shard, as are the next.
        self._records: defaultdict[tuple[str, str], list[Record]] = defaultdict(list)
        self._endpoint = endpoint = Endpoint(self._addresses[0])
        self._arn = endpoint.call(
            "CreateTable",
            TableName=self.name,
            AttributeDefinitions=[{"AttributeName": "key", "AttributeType": "S"}],
            KeySchema=[{"AttributeName": "key", "KeyType": "HASH"}],
            BillingMode="PAY_PER_REQUEST",
            StreamSpecification={"StreamEnabled": True, "StreamViewType": "NEW_AND_OLD_IMAGES"},
        )["TableDescription"]["LatestStreamArn"]
        stream = endpoint.call("DescribeStream", StreamArn=self._arn)["StreamDescription"]
        self._shards = [shard["ShardId"] for shard in stream["Shards"]]
        return db.table(self.name)

    def step(self, caller: Caller) -> None:
        name, random = caller.name, caller.random
        at = Endpoint(random.choice(self._addresses), HASTY_S if "hasty" in name else PATIENT_S)
        match kind := random.choices(list(SHARES), list(SHARES.values()))[0]:
            case "follow":
                shard = random.choice(self._shards)
                self.attempt(name, shard, kind, partial(self._follow, at, name, shard, 20))
            case "write pair":
                serial = next(self.serials)
                puts = [{"Put": self._put(key, serial)} for key in PAIR]
                write = partial(at.call, "TransactWriteItems", TransactItems=puts)
                self.attempt(name, serial, kind, write)
            case "read pair":
                self.attempt(name, None, kind, partial(self._read_pair, at))
            case _:
                self._use_item(name, at, random, kind)

    def _use_item(self, caller: str, at: Endpoint, random: Random, kind: Any) -> None:
        key = self._keys[slot := random.randrange(KEYS)]
        serial = next(self.serials) if kind in ("put", "swap") else ABSENT
        call = Call(kind, serial, self._seen.get(key, ABSENT) if kind == "swap" else ABSENT)
        entry = self.attempt(caller, key, call, partial(self._perform, at, str(key), call))
        if entry.outcome == "ok":
            self._seen[key] = ItemModel().step(entry.result, Operation(call, None, 0, 0)) or ABSENT
        elif entry.outcome == "unknown" and kind != "get":
            self._open_writes[key] += 1
            if self._open_writes[key] == OPEN_WRITES_MAX:
                self._keys[slot] += KEYS

    def _key(self, key: str) -> dict[str, Any]:
        return {"TableName": self.name, "Key": {"key": {"S": key}}}

    def _put(self, key: str, serial: int) -> dict[str, Any]:
        return {"TableName": self.name, "Item": {"key": {"S": key}, "serial": {"N": str(serial)}}}

    def _perform(self, at: Endpoint, key: str, call: Call) -> int:
        if call.kind == "get":
            return _serial(at.call("GetItem", **self._key(key)).get("Item"))
        if call.kind != "swap":
            operation = "PutItem" if call.serial else "DeleteItem"
            request = self._put(key, call.serial) if call.serial else self._key(key)
            return _serial(at.call(operation, **request, ReturnValues="ALL_OLD").get("Attributes"))
        values = {":new": call.serial} | ({":old": call.expected} if call.expected else {})
        try:
            at.call(
                "UpdateItem",
                **self._key(key),
                UpdateExpression="SET #s = :new",
                ConditionExpression="#s = :old" if call.expected else "attribute_not_exists(#s)",
                ExpressionAttributeNames={"#s": "serial"},
                ExpressionAttributeValues={name: {"N": str(n)} for name, n in values.items()},
                ReturnValuesOnConditionCheckFailure="ALL_OLD",
            )
        except Refused as refusal:
            if refusal.kind != "ConditionalCheckFailedException":
                raise
            return _serial(refusal.body.get("Item"))
        return call.expected

    def _read_pair(self, at: Endpoint) -> list[int]:
        gets = [{"Get": self._key(key)} for key in PAIR]
        answer = at.call("TransactGetItems", TransactItems=gets)
        return [_serial(each.get("Item")) for each in answer["Responses"]]

    def _follow(self, at: Endpoint, reader: str, shard: str, limit: int) -> int:
        """One page. Now and then it goes on from its last record, as after a restart."""
        records, iterator = self._records[reader, shard], self._iterators.pop((reader, shard), None)
        if iterator is None:
            start = {"ShardIteratorType": "AFTER_SEQUENCE_NUMBER" if records else "TRIM_HORIZON"}
            start |= {"SequenceNumber": str(records[-1].number)} if records else {}
            answer = at.call("GetShardIterator", StreamArn=self._arn, ShardId=shard, **start)
            iterator = answer["ShardIterator"]
        page = at.call("GetRecords", ShardIterator=iterator, Limit=limit)
        for body in (each["dynamodb"] for each in page["Records"]):
            images = _serial(body.get("OldImage")), _serial(body.get("NewImage"))
            records.append(Record(int(body["SequenceNumber"]), body["Keys"]["key"]["S"], *images))
        if len(records) % 3 == 0:
            self._iterators[reader, shard] = page["NextShardIterator"]
        return len(page["Records"])

    def check(self) -> Iterator[str]:
        yield from self._check_items()
        torn = [e.result for e in self.history if e.call == "read pair" and e.outcome == "ok"]
        yield from complain("transactions seen in part", [p for p in torn if p[0] != p[1]])
        while True:  # Until no write that was in doubt has landed meanwhile.
            rows = {row["key"]: row["serial"] for row in self.table.scan()}
            if not sum(self._follow(self._endpoint, "last", s, 1_000) for s in self._shards):
                break
        yield from self._check_stream(rows)

    def _check_items(self) -> Iterator[str]:
        histories: defaultdict[int, list[Operation[Call, int]]] = defaultdict(list)
        for e in self.history:
            # A write that was not applied is left out, so any trace of it is a violation.
            if isinstance(e.call, Call) and e.outcome == "ok":
                histories[e.key].append(Operation(e.call, e.result, e.start, e.end, e.caller))
            elif isinstance(e.call, Call) and e.outcome == "unknown" and e.call.kind != "get":
                histories[e.key].append(Operation(e.call, None, e.start, None, e.caller))
        for key, history in sorted(histories.items()):
            try:
                if violation := find_violation(ItemModel(), history):
                    yield f"item {key} is not linearizable: {violation}"
            except Undecided as error:
                yield f"item {key} could not be checked: {error}"

    def _check_stream(self, rows: dict[str, int]) -> Iterator[str]:
        last = {shard: self._records["last", shard] for shard in self._shards}
        strayed = {r for (r, s), own in self._records.items() if own != last[s][: len(own)]}
        yield from complain("readers whose stream differs from the last", strayed)
        mirror: dict[str, int] = {}
        broken = []
        for records in last.values():
            for before, record in zip([None, *records], records, strict=False):
                is_in_order = before is None or before.number < record.number
                if not is_in_order or mirror.get(record.key, ABSENT) != record.old:
                    broken.append(record)
                mirror[record.key] = record.new
        yield from complain("records that do not follow from the one before", broken)
        if {key: serial for key, serial in mirror.items() if serial} != rows:
            yield "the stream does not rebuild the table"
        found = Counter(each.new for records in last.values() for each in records if each.new)
        wrong = []
        for e in self.history:
            if e.call == "write pair":
                serial, count = e.key, len(PAIR)
            elif isinstance(e.call, Call) and e.call.serial:
                has_failed = e.outcome == "ok" and e.call.kind == "swap"
                serial, count = e.call.serial, int(not has_failed or e.result == e.call.expected)
            else:
                continue
            allowed = {"ok": [count], "unavailable": [0], "unknown": [0, count]}[e.outcome]
            wrong += [serial] if found[serial] not in allowed else []
        yield from complain("writes with more or fewer records than their answers allow", wrong)


def _serial(item: dict[str, Any] | None) -> int:
    return int(item["serial"]["N"]) if item else ABSENT
