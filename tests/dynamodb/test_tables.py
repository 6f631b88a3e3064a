from uuid import UUID

import pytest

from shardkv import ConditionFailed
from shardkv_proto.admin import SetHistory
from tests.dynamodb.plain import Table, attributes, definition, index, key_schema, refused
from tests.waiting import wait_until


def units(reads, writes):
    return {"ProvisionedThroughput": {"ReadCapacityUnits": reads, "WriteCapacityUnits": writes}}


def reads_of(described):
    return described["ProvisionedThroughput"]["ReadCapacityUnits"]


def test_a_table_is_made_whole_and_described_as_it_was_given(dynamodb, db):
    name, odd = "." + "t" * 254, "a:b, c[]." + "x" * 200
    local = index("-" * 255, "pk", "n", "INCLUDE", "v")
    others = {"KeySchema": [{"AttributeName": odd, "KeyType": "HASH"}], **units(3, 4)}
    given = definition(
        name,
        "sk",
        {"sk": "B", "n": "N", odd: "S"},
        LocalSecondaryIndexes=[local],
        GlobalSecondaryIndexes=[index("by_odd", "", "", "KEYS_ONLY") | others],
        BillingMode="PROVISIONED",
        TableClass="STANDARD_INFREQUENT_ACCESS",
        SSESpecification={"Enabled": False},
        **units(1, 2),
    )
    made = dynamodb.create_table(**given)["TableDescription"]
    assert made["TableStatus"] == made["GlobalSecondaryIndexes"][0]["IndexStatus"] == "ACTIVE"
    table = Table(dynamodb, made["TableArn"])
    table.fill([{"pk": "a", "sk": b"1", odd: "x"}, {"pk": "a", "sk": b"2", odd: "y", "n": 1}])
    described = table.described()
    [by_n], [by_odd] = described["LocalSecondaryIndexes"], described["GlobalSecondaryIndexes"]
    assert (described["TableId"], described["KeySchema"]) == (made["TableId"], given["KeySchema"])
    assert described["AttributeDefinitions"] == attributes(**{odd: "S"}, n="N", pk="S", sk="B")
    assert described["TableClassSummary"]["TableClass"] == given["TableClass"]
    assert by_n["Projection"] == {"ProjectionType": "INCLUDE", "NonKeyAttributes": ["v"]}
    assert (reads_of(described), reads_of(by_odd)) == (1, 3)
    assert "BillingModeSummary" not in described
    assert UUID(described["TableId"]).version == 4
    assert [each["ItemCount"] for each in (described, by_n, by_odd)] == [2, 1, 2]
    with refused("Table already exists", "ResourceInUseException"):
        dynamodb.create_table(**given)
    db.clone_table(name, "copy")
    assert Table(dynamodb, "copy").read("scan", IndexName=local["IndexName"]) == [
        {"pk": "a", "sk": b"2", "n": 1}
    ]
    pages = dynamodb.get_paginator("list_tables").paginate(PaginationConfig={"PageSize": 1})
    assert [page["TableNames"] for page in pages] == [[name], ["copy"]]
    assert table.delete_table()["TableDescription"]["TableStatus"] == "DELETING"
    with refused("not found", "ResourceNotFoundException"):
        table.described()


def test_a_bad_table_is_refused_and_leaves_nothing(dynamodb, db):
    def with_index(*indexes):
        return {"GlobalSecondaryIndexes": indexes}

    for options, message in [
        ({"KeySchema": key_schema("", "pk")}, "not a HASH key type"),
        ({"KeySchema": key_schema("id")}, "not defined in AttributeDefinitions"),
        ({"AttributeDefinitions": attributes(pk="S", v="S")}, "does not exactly match"),
        (units(1, 1), "Neither ReadCapacityUnits nor WriteCapacityUnits"),
        ({"BillingMode": "PROVISIONED"}, "must both be specified"),
        ({"LocalSecondaryIndexes": [index("idx", "pk")]}, "does not have a range key"),
        (with_index(index("idx", "pk", "", "INCLUDE")), "NonKeyAttributes is not specified"),
        (with_index(index("idx", "pk") | units(1, 1)), "should not be specified for index: idx"),
        (with_index(*[index("idx", "pk")] * 2), "Duplicate index name: idx"),
        (with_index(*[index(f"idx{n}", "pk") for n in range(21)]), "limit of 20"),
        ({"SSESpecification": {"Enabled": True}}, "does not support encryption"),
        ({"ResourcePolicy": "{}"}, "does not support the parameter ResourcePolicy"),
    ]:
        with refused(message):
            dynamodb.create_table(**definition("bad", **options))
    assert db.tables() == []


def test_an_index_is_added_and_dropped_online(dynamodb, db, name):
    table = Table.create(dynamodb, name)
    values = ["fits", 7, "", None]
    table.fill([{"pk": "none"}, *({"pk": str(n), "g": g} for n, g in enumerate(values))])
    create = {
        "AttributeDefinitions": attributes(g="S"),
        "GlobalSecondaryIndexUpdates": [{"Create": index("by_g", "g", "", "KEYS_ONLY")}],
    }
    table.update_table(**create)
    table.put_item(Item={"pk": "later", "g": "fits", "v": 1})
    wait_until(lambda: table.described()["GlobalSecondaryIndexes"][0]["IndexStatus"] == "ACTIVE")
    found = table.read("scan", IndexName="by_g")
    assert sorted(found, key=str) == [{"pk": "0", "g": "fits"}, {"pk": "later", "g": "fits"}]
    assert db.table(name).verify_index("by_g").ok
    with refused("already exists"):
        table.update_table(**create)
    with refused("Attributes cannot be redefined"):
        table.update_table(
            AttributeDefinitions=attributes(g="N"),
            GlobalSecondaryIndexUpdates=[{"Create": index("other", "g")}],
        )
    drop = {"GlobalSecondaryIndexUpdates": [{"Delete": {"IndexName": "by_g"}}]}
    assert table.update_table(**drop)["TableDescription"]["AttributeDefinitions"] == attributes(
        pk="S"
    )
    table.put_item(Item={"pk": "free", "g": 7})
    with refused("by_g", "ResourceNotFoundException"):
        table.update_table(**drop)


def test_billing_changes_for_a_table_and_its_indexes_together(dynamodb, name):
    table = Table.create(dynamodb, name, GlobalSecondaryIndexes=[index("idx", "pk")])

    def update(**request):
        described = table.update_table(**request)["TableDescription"]
        mode = described["BillingModeSummary"]["BillingMode"]
        return mode, reads_of(described), reads_of(described["GlobalSecondaryIndexes"][0])

    def on_demand_since():
        return table.described()["BillingModeSummary"]["LastUpdateToPayPerRequestDateTime"]

    with refused("ProvisionedThroughput must be specified when BillingMode is PROVISIONED"):
        update(BillingMode="PROVISIONED")
    with refused("must be specified for index: idx"):
        update(BillingMode="PROVISIONED", **units(5, 5))
    of_index = {"GlobalSecondaryIndexUpdates": [{"Update": {"IndexName": "idx", **units(2, 2)}}]}
    assert update(BillingMode="PROVISIONED", **units(5, 5), **of_index) == ("PROVISIONED", 5, 2)
    with refused("for the table will not change"):
        update(**units(5, 5))
    with refused("for the index idx will not change"):
        update(**of_index)
    with refused("At least one of"):
        update()
    assert update(**units(6, 5)) == ("PROVISIONED", 6, 2)
    assert on_demand_since() == (created := table.described()["CreationDateTime"])
    assert update(BillingMode="PAY_PER_REQUEST") == ("PAY_PER_REQUEST", 0, 0)
    assert on_demand_since() > created


def test_point_in_time_recovery_keeps_the_history(dynamodb, db, name):
    table, day_ms = Table.create(dynamodb, name), 86_400_000

    def recovery(reply):
        return reply["ContinuousBackupsDescription"]["PointInTimeRecoveryDescription"]

    def update(enabled, **days):
        wanted = {"PointInTimeRecoveryEnabled": enabled, **days}
        return recovery(table.update_continuous_backups(PointInTimeRecoverySpecification=wanted))

    def history_ms():
        return db.table(name).record.history_ms

    off, own_ms = {"PointInTimeRecoveryStatus": "DISABLED"}, history_ms()
    assert recovery(table.describe_continuous_backups()) == update(False) == off
    on = update(True)
    assert (on["PointInTimeRecoveryStatus"], on["RecoveryPeriodInDays"]) == ("ENABLED", 35)
    wait_until(lambda: history_ms() == 35 * day_ms)
    shorter = update(True, RecoveryPeriodInDays=2)
    assert shorter["EarliestRestorableDateTime"] == on["EarliestRestorableDateTime"]
    wait_until(lambda: history_ms() == 2 * day_ms)
    assert update(False) == off
    wait_until(lambda: history_ms() == own_ms)

    update(True)
    table.update_table(StreamSpecification={"StreamEnabled": True, "StreamViewType": "KEYS_ONLY"})
    update(False)
    wait_until(lambda: history_ms() == day_ms)  # The stream's.
    update(True)
    db.admin(SetHistory(db.table(name).record.id, own_ms))
    assert recovery(table.describe_continuous_backups()) == off


def test_the_calls_that_terraform_makes(dynamodb, cluster, db, name):
    def tags(**pairs):
        return [{"Key": key, "Value": value} for key, value in pairs.items()]

    table = Table.create(dynamodb, name, Tags=tags(a="1", b="2"), DeletionProtectionEnabled=True)
    try:
        with refused("protected against deletion"):
            table.delete_table()
        with pytest.raises(ConditionFailed, match="--no-protect"):
            db.drop_table(name)
    finally:
        table.update_table(DeletionProtectionEnabled=False)
    described = table.described()
    assert described["WarmThroughput"]["Status"] == "ACTIVE"
    arn = {"ResourceArn": described["TableArn"]}
    dynamodb.tag_resource(**arn, Tags=tags(b="", c="3"))
    dynamodb.untag_resource(**arn, TagKeys=["a", "absent"])
    with refused("The Tag Value provided is invalid"):
        dynamodb.tag_resource(**arn, Tags=tags(größe="1,2"))
    with refused("Number of Tags"):
        dynamodb.tag_resource(**arn, Tags=tags(**{f"k{n}": "" for n in range(49)}))
    assert dynamodb.list_tags_of_resource(**arn)["Tags"] == tags(b="", c="3")
    assert table.describe_contributor_insights()["ContributorInsightsStatus"] == "DISABLED"
    assert table.describe_kinesis_streaming_destination()["KinesisDataStreamDestinations"] == []
    [endpoint] = dynamodb.describe_endpoints()["Endpoints"]
    assert f"http://{endpoint['Address']}" == cluster.dynamodb
    table.delete_table()
