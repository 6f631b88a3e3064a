"""Everything that a client can ask for, asked of another team's table by a limited admin.

Each test goes through the product's own list, and so fails for a new entry until it has a case.
"""

from contextlib import closing
from typing import get_args

import msgspec
import pytest
from botocore.exceptions import ClientError

from shardkv import Denied
from shardkv_gateway.dynamodb.api import OPERATIONS
from shardkv_proto import access, admin, requests
from shardkv_proto.cluster.backups import Origin
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.keys import END
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.records import Hold
from shardkv_proto.transactions import Commit, Noted
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from shardkv_router.confinement import RULES
from tests.grpc.calling import fields, refused, values
from tests.security.secured import bearer

WHOLE_CLUSTER = [
    admin.CompactNode("node1"),
    admin.GetCompaction("node1", "id"),
    admin.GetOutlook(),
    admin.ListCandidates(1),
    admin.MakePlan("token"),
    admin.SetClock("node1", 0),
    admin.TrustCopy(1, "node1"),
]
# They are answered, with nothing of other tables.
FILTERED = [
    admin.GetAudit(),
    admin.GetAwsSecret("skv_any"),
    admin.GetClock(),
    admin.GetHeat(),
    admin.GetRevision(),
    admin.GetSlow(among=("payroll",)),
    admin.GetStatus(),
    admin.ListKeySpaces(),
    admin.ListPlans(),
    admin.ListTokens(),
    admin.SetPolicy(),
]


def commands_on(other, own, plan):
    index = Index(name="new", columns=parse_index_columns("n:int"), scope="local", token="token")
    hold = Hold(id="new", tables=(other.id,), version=1, lease_s=10)
    return [
        admin.CreateTable("payroll_2", other.schema, "token"),
        admin.CreateTable("shop_2", own.schema, "token", origin=Origin(own, (), (), 1 << 60)),
        admin.FinishRestore(other.id),
        admin.DropTable(other.id),
        admin.RenameTable(other.id, "shop_taken", "token", 1 << 40),
        admin.RenameTable(own.id, "elsewhere", "token", 1 << 40),
        admin.RenameTable(own.id, other.name, "token", 1 << 40, swap=True),
        admin.SetHistory(other.id, 60_000),
        admin.SetTtl(other.id, 1, True),
        admin.SetTtlField(other.id, "pay"),
        admin.SetProperties(other.id, protected=True),
        admin.CreateIndex(other.id, index),
        admin.DropIndex(other.indexes[0].id),
        admin.PutHold(hold),
        admin.PutHold(Hold(id="theirs", tables=(own.id,), version=1, lease_s=10)),
        admin.ReleaseHold("theirs"),
        admin.ReportDeletion(other.name, "id", False, True, 1),
        admin.ReportRepair(other.name, "id", "by_pay", 1),
        admin.GetAudit(table=other.name),
        admin.ListIndexes(other.name),
        admin.ListPartitions(other.name),
        admin.ListPartitions(f"{other.name}/by_pay"),
        admin.GetHistory(other.name),
        admin.Verify(other.name),
        admin.Verify(),
        admin.GetHeat(other.name),
        admin.GetSlow(other.name),
        admin.GetTraffic(other.name),
        admin.GetHeatMap(other.name),
        admin.SplitPartition(other.name, b"m"),
        admin.MergePartition(other.name, 1, "token"),
        admin.AlterTable(other.name, 1, "token"),
        admin.SaltKey(other.name, b"p", 2, "token"),
        admin.RekeyTable(other.name, own.schema, "token"),
        admin.GetPlan(plan),
        admin.SteerPlan(plan, "approve"),
        admin.SteerPlan(plan, "cancel"),
        admin.SetPolicy("auto"),
        admin.CreateToken("wider", "read", "0" * 64),
        admin.CreateToken("wider", "read", "0" * 64, tables=("shop_*", other.name)),
    ]


def test_every_command(secured, teams):
    db, tables = secured.admin, secured.client_map().tables
    other, plan = tables["payroll"], db.plan_replicas("payroll", 1).id
    db.admin(admin.PutHold(Hold(id="theirs", tables=(other.id,), version=1, lease_s=60)))
    refused = [*WHOLE_CLUSTER, *commands_on(other, tables["shop_items"], plan)]
    refused.append(admin.RevokeToken(access.id_of(access.digest_of(secured.tokens["read"]))))
    assert set(map(type, refused + FILTERED)) == set(get_args(admin.AnyCommand))
    assert RULES.keys() == set(get_args(admin.AnyCommand)) - set(map(type, WHOLE_CLUSTER))

    assert not list(teams.other.scan(where=[("pay", "<", 0)])) and db.slow("payroll")
    with secured.connect(teams.tokens["admin"], "node2") as shop:
        for command in refused:
            with pytest.raises(Denied, match=r"'shop-admin' may not .* limited to shop_\*"):
                shop.admin(command)
        for command in FILTERED:
            answer = msgspec.json.encode(shop.admin(command))
            assert not any(word in answer for word in (b"payroll", b"hush", b"read-only")), command
    over_http = msgspec.to_builtins(admin.DropTable(other.id))
    assert secured.site().post(over_http, token=teams.tokens["admin"]).status == 403
    assert secured.client_map().tables["payroll"] == other
    assert db.cancel_plan(plan).approved_by is None
    db.admin(admin.ReleaseHold("theirs"))


@pytest.mark.parametrize("entry", ["router1", "node1", "node2"])
def test_every_kind_of_request(secured, teams, entry):
    map, everything = secured.client_map(), [(b"", END)]
    own, other = map.tables["shop_items"].layout, map.tables["payroll"].layout
    scan, delete = requests.Scan(b"", END), Write(0, b"p", Kind.DELETE, b"")
    bodies = [
        requests.Gets([b"p"]),
        requests.Writes(bytes(16), [delete]),
        requests.Writes(bytes(16), [Write(0, b"p", Kind.LOAD, b"")]),
        scan,
        requests.Query(1, everything, scan),
        requests.Flush(1, everything),
        requests.CheckIndex(1),
        requests.Now(everything),
        requests.Changes(everything, 0),
    ]
    allowed = Commit(bytes(16), 0, own, b"p", [(own, delete)]).encode()
    foreign = [
        Commit(bytes(16), 1, other, b"p"),
        Commit(bytes(16), 1, own, b"p", [(own, delete), (other, delete)]),
        Commit(bytes(16), 1, own, b"p", [(own, delete), (other, Write(1, b"p", Kind.CHECK, b""))]),
        Commit(bytes(16), 1, own, b"p", [(own, delete)], [Noted(other, b"p", b"", 1)]),
        Commit(reads=[Noted(other, b"", END, 1)]),
    ]
    commits = [requests.Commits([allowed, commit.encode()]) for commit in foreign]
    assert {type(body) for body in bodies + commits} == set(get_args(requests.Body))

    node = map.partitions_of(map.tables["payroll"])[0].primary
    layouts = (other, map.tables["payroll/by_pay"].layout)
    asked = [requests.Request(node, layout, body) for body in bodies for layout in layouts]
    asked += [requests.Request(node, own, body) for body in commits]
    address = secured.cluster.address_of(entry)
    with closing(secured.session(address, teams.tokens["admin"])) as session:
        for request in asked:
            reply = session.ask(request)
            assert (reply.status, "payroll" in reply.message) == (Status.DENIED, False), request


def test_every_grpc_method(secured, teams):
    row = {"table": "payroll", "key": values("ada")}
    put = kv.PutRequest(table="payroll", fields=fields({"id": "ada"}))
    scan, query = kv.ScanRequest(table="payroll"), kv.QueryRequest(table="payroll", index="by_pay")
    writes, tables = [kv.Write(put=put)], {"tables": ["shop_items", "payroll"]}
    asked = {
        "Get": kv.GetRequest(**row),
        "GetMany": kv.GetManyRequest(table="payroll"),
        "Scan": scan,
        "Count": scan,
        "Query": query,
        "QueryCount": query,
        "Snapshot": kv.SnapshotRequest(**tables),
        "HoldSnapshot": kv.SnapshotRequest(**tables),
        "Changes": kv.ChangesRequest(**tables),
        "Put": put,
        "Update": kv.UpdateRequest(**row),
        "Delete": kv.DeleteRequest(**row),
        "WriteMany": kv.WriteManyRequest(writes=writes),
        "DeleteRange": kv.DeleteRangeRequest(table="payroll"),
        "NewRequestIds": kv.WriteManyRequest(writes=writes),
        "Transact": kv.TransactRequest(writes=writes),
        "NewTransactionId": kv.TransactRequest(writes=writes),
    }
    methods = kv.DESCRIPTOR.services_by_name["Kv"].methods
    assert {*asked, "Settle"} == {method.name for method in methods}
    shop, operator = bearer(teams.tokens["admin"]), bearer(secured.tokens["admin"])
    with secured.channel(secured.cluster.address_of("node3")) as channel:
        stub = KvStub(channel)
        (outcome,) = stub.WriteMany(asked.pop("WriteMany"), metadata=shop).outcomes
        assert outcome.failure.kind == kv.Failure.DENIED
        for name, request in asked.items():
            failure = refused("PERMISSION_DENIED", getattr(stub, name), request, metadata=shop)
            assert "limited to shop_*" in failure.message

        # Neither another's request id nor its read token gets at its table.
        id = stub.NewTransactionId(asked["Transact"], metadata=operator).request_id
        failure = refused("UNKNOWN", stub.Settle, kv.SettleRequest(request_id=id), metadata=shop)
        assert "this token may not use" in failure.message
        read = stub.Get(kv.GetRequest(**row, for_transaction=True), metadata=operator)
        check = kv.TransactRequest(read_tokens=[read.read_token])
        refused("ABORTED", stub.Transact, check, metadata=shop)
        assert stub.Transact(check, metadata=operator).version

        own = kv.Write(put=kv.PutRequest(table="shop_items", fields=fields({"id": "grpc"})))
        version = stub.Transact(kv.TransactRequest(writes=[own]), metadata=shop).version
        found = stub.Get(kv.GetRequest(table="shop_items", key=values("grpc")), metadata=shop)
        assert found.row.version == version
        assert stub.Snapshot(kv.SnapshotRequest(), metadata=shop).version >= version
    assert teams.other.get("ada") == {"id": "ada", "pay": 100}


def test_every_dynamodb_operation(secured, teams):
    key = secured.admin.create_token("ledger-key", "admin", tables="ledger", aws=True)
    definition = {
        "KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}],
        "AttributeDefinitions": [{"AttributeName": "id", "AttributeType": "S"}],
        "BillingMode": "PAY_PER_REQUEST",
        "StreamSpecification": {"StreamEnabled": True, "StreamViewType": "NEW_IMAGE"},
    }
    made = secured.dynamodb(key).create_table(TableName="ledger", **definition)["TableDescription"]
    arn, stream = made["TableArn"], {"StreamArn": made["LatestStreamArn"]}
    streams = secured.dynamodb(key, "dynamodbstreams")
    shard = streams.describe_stream(**stream)["StreamDescription"]["Shards"][0]["ShardId"]
    start = {**stream, "ShardId": shard, "ShardIteratorType": "TRIM_HORIZON"}
    iterator = streams.get_shard_iterator(**start)["ShardIterator"]
    assert streams.get_records(ShardIterator=iterator)["Records"] == []

    table, item = {"TableName": "ledger"}, {"id": {"S": "ada"}}
    row = {**table, "Key": item}
    asked = {
        **dict.fromkeys(("GetItem", "UpdateItem", "DeleteItem"), row),
        "PutItem": {"TableName": arn, "Item": item},
        "BatchGetItem": {"RequestItems": {"ledger": {"Keys": [item]}}},
        "BatchWriteItem": {"RequestItems": {"ledger": [{"PutRequest": {"Item": item}}]}},
        "Query": {
            **table,
            "KeyConditionExpression": "id = :id",
            "ExpressionAttributeValues": {":id": item["id"]},
        },
        "TransactGetItems": {"TransactItems": [{"Get": row}]},
        "TransactWriteItems": {"TransactItems": [{"Delete": row}]},
        "CreateTable": {**table, **definition},
        "UpdateTable": {**table, "DeletionProtectionEnabled": True},
        "TagResource": {"ResourceArn": arn, "Tags": [{"Key": "a", "Value": "b"}]},
        "UntagResource": {"ResourceArn": arn, "TagKeys": ["a"]},
        "ListTagsOfResource": {"ResourceArn": arn},
        "UpdateContinuousBackups": {
            **table,
            "PointInTimeRecoverySpecification": {"PointInTimeRecoveryEnabled": True},
        },
        "UpdateTimeToLive": {
            **table,
            "TimeToLiveSpecification": {"Enabled": True, "AttributeName": "at"},
        },
        **dict.fromkeys(("Scan", "DeleteTable", "DescribeTable", "DescribeTimeToLive"), table),
        "DescribeContinuousBackups": table,
        "DescribeContributorInsights": table,
        "DescribeKinesisStreamingDestination": table,
        "ListStreams": table,
        "DescribeStream": stream,
        "GetShardIterator": start,
        "GetRecords": {"ShardIterator": iterator},
    }
    assert {*asked, "ListTables", "DescribeLimits", "DescribeEndpoints"} == OPERATIONS.keys()
    shop, shop_streams = (
        secured.dynamodb(teams.keys["admin"], each) for each in ("dynamodb", "dynamodbstreams")
    )
    calls = {
        name: getattr(client, method)
        for client in (shop, shop_streams)
        for method, name in client.meta.method_to_api_mapping.items()
    }
    for name, request in asked.items():
        with pytest.raises(ClientError, match=r"AccessDeniedException.*limited to shop_\*"):
            calls[name](**request)
    assert all(name.startswith("shop_") for name in shop.list_tables()["TableNames"])
    assert shop_streams.list_streams()["Streams"] == []
    secured.admin.drop_table("ledger")
