from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random
from string import ascii_lowercase
from uuid import UUID

import pytest

from shardkv_cli.advisor import columns, sample
from shardkv_cli.advisor.advice import advise
from shardkv_cli.advisor.model import Pattern, Workload
from shardkv_cli.advisor.sample import open_sample
from shardkv_proto.errors import InvalidRequest
from tests.advisor import cases

TB = 10**12


def ask(rows, *patterns, **options):
    parsed = tuple(Pattern.parse(*pattern.split()) for pattern in patterns)
    workload = Workload(table="t", patterns=parsed, **options)
    with open_sample(rows, workload.indexable) as data:
        return advise(data, workload)


@pytest.fixture(params=[{}, {"nodes": 10, "expected_bytes": 2 * TB}], ids=["small", "large"])
def blindly(request):
    """Asks with the columns shuffled and named at random, and translates the answer back."""

    def run(rows, *patterns):
        rows, random = list(rows), Random(request.node.name)
        names = random.sample(list(rows[0]), len(rows[0]))
        alias = dict(zip(names, random.sample(ascii_lowercase, len(names)), strict=True))
        renamed = ({alias[name]: row[name] for name in names} for row in rows)
        advice = ask(renamed, *(p.format(**alias) for p in patterns), **request.param)
        real, chosen = {short: name for name, short in alias.items()}, advice.recommendation
        key = [real[name] for name in chosen.hash + chosen.sort + chosen.range]
        indexes = {real[index.on[0]]: (index.scope, index.by) for index in chosen.indexes}
        return (chosen.method, *key), indexes, advice

    return run


def test_sensor_readings(blindly):
    key, indexes, advice = blindly(cases.readings(), "scan {sensor}:{at}")
    assert (key, indexes) == (("range", "sensor", "at"), {})
    best, by_time = advice.candidates[0], advice.candidates[-1]
    assert best.write_share < 1.2 / advice.nodes
    assert best.reach[0].partitions == 1
    # Its data is even, and only the windows show what is wrong with it.
    assert by_time.data_share < 1.2 / advice.nodes
    assert by_time.write_share == 1


def test_sensors_that_report_at_their_own_pace(blindly):
    key, indexes, advice = blindly(cases.uneven_readings(), "scan {sensor}:{at}", "scan {at}")
    assert (key, indexes) == (("range", "sensor", "at"), {})
    assert advice.recommendation.commands[0].count("--split-at") == advice.nodes - 1


def test_a_feed_with_a_celebrity(blindly):
    key, indexes, advice = blindly(cases.feed(), "scan {user}:{at}:desc=5", "lookup {id}")
    assert (key, indexes) == (("compound", "user", "at", "id"), {"id": ("global", "hash")})
    assert [salt.key for salt in advice.recommendation.salt] == [["celebrity"]]


def test_a_catalogue_filtered_by_several_attributes():
    filters = ["category,price=9", "category", "brand", "attrs.colour", "tags[]"]
    patterns = ["lookup sku=20", "scan category:price:desc", *(f"filter {f}" for f in filters)]
    advice = ask(cases.shop(), *patterns, unique=(("sku",),), changing=("price", "stock"))
    assert [line.removeprefix("shardkv ") for line in advice.recommendation.commands] == [
        "table create t --hash sku:str",
        "index create t by_category_price --on category:str,price:float:desc --local",
        "index create t by_brand --on brand:str --global --by hash",
        "index create t by_attrs_colour --on attrs.colour:str --local",
        "index create t by_tags --on 'tags[]:str' --local",
    ]


def test_a_field_that_changes_is_in_no_key():
    told = ask(cases.feed(1000), "scan user:likes:desc=9", "lookup id", changing=("likes",))
    assert not any("likes" in c.hash + c.sort + c.range for c in told.candidates)
    assert told.recommendation.indexes[0].descending == ["likes"]
    untold = ask(cases.feed(1000), "scan user:likes:desc=9", "lookup id")
    assert any("does not show which fields change" in each for each in untold.warnings)


def test_what_must_be_unique_gets_a_unique_index_unless_it_is_the_key():
    rows = [{"id": n * 7 % 500, "email": f"e{n}" if n % 9 else None} for n in range(500)]
    chosen = ask(rows, "lookup id", "lookup email", unique=(("id",), ("email",))).recommendation
    assert chosen.commands[1:] == [
        "shardkv index create t by_email --on email:str --unique --by hash"
    ]
    with pytest.raises(InvalidRequest, match="again in 1 of the rows"):
        ask([*rows, {"id": 500, "email": "e1"}], unique=(("email",),))


@pytest.mark.parametrize("id_of", [int, lambda n: UUID(int=n * 7919 % 500)], ids=["serial", "uuid"])
def test_an_id_ends_a_key_whose_times_only_happen_to_differ(id_of):
    start = datetime(2026, 1, 1, tzinfo=UTC)
    rows = [{"n": id_of(n), "user": n % 50, "at": start + timedelta(minutes=n)} for n in range(500)]
    chosen = ask(rows, "scan user:at").recommendation
    assert chosen.hash + chosen.sort + chosen.range == ["user", "at", "n"]


def test_rows_that_are_written_together_share_a_partition_if_that_is_common():
    often = ask(cases.order_lines(), "together order=3", "lookup id").candidates[0]
    assert (often.hash, often.sort, often.transactions[0].crossing_share) == (["order"], ["id"], 0)
    seldom = ask(cases.order_lines(), "together order", "lookup id=9")
    assert seldom.recommendation.hash == ["id"]
    assert any("different partitions" in d.choice for d in seldom.recommendation.decisions)


def test_opposite_orders_share_a_key_and_the_rarer_reads_it_in_reverse():
    best = ask(cases.posts(1000), "scan user:at:desc", "scan user:at:asc=2").candidates[0]
    assert best.label == "--hash user:str --sort at:timestamp,id:int"
    assert [reach.reverse for reach in best.reach] == [False, True]


def test_three_hash_keys_fill_no_more_partitions_than_they_have_buckets():
    rows = ({"region": "abc"[n * n % 7 % 3], "at": cases.moment(n)} for n in range(2000))
    chosen = ask(rows, "scan region:at", expected_bytes=2 * TB).recommendation
    assert chosen.partitions.count == sum(salt.buckets for salt in chosen.salt) <= 192


def test_a_time_leads_no_key_even_if_the_rows_come_shuffled():
    rows = Random(0).sample(list(cases.readings()), 2000)
    assert ask(rows, "scan at").recommendation.range == ["sensor", "at"]


def test_a_range_of_time_alone_gets_a_prefix(blindly):
    assert blindly(cases.readings(), "scan {at}")[:2] == (("range", "sensor", "at"), {})


def test_posts(blindly):
    key, indexes, advice = blindly(cases.posts(), "scan {user}:{at}", "lookup {id}")
    assert (key, indexes) == (("compound", "user", "at", "id"), {"id": ("global", "hash")})
    assert ":timestamp:desc" in advice.recommendation.commands[0]


def test_a_catalogue(blindly):
    filters = ["filter {category}", "filter {colour}", "filter {price}"]
    key, indexes, _ = blindly(cases.catalogue(), "lookup {id}", *filters)
    assert key == ("hash", "id")
    assert indexes == dict.fromkeys(["category", "colour", "price"], ("local", None))


@pytest.mark.parametrize("listing", ["lookup {owner}", "filter {owner}"])
def test_files(blindly, listing):
    key, indexes, _ = blindly(cases.files(), "lookup {id}", listing)
    assert (key, indexes) == (("hash", "id"), {"owner": ("global", "hash")})


def test_a_heavy_tenant(blindly):
    key, _, advice = blindly(cases.tenants(), "scan {tenant}:{at}")
    (salt,) = advice.recommendation.salt
    assert (key, salt.key) == (("compound", "tenant", "at"), ["big co"])
    assert salt.share == pytest.approx(0.4, abs=0.02)
    assert advice.candidates[0].write_share < 1.5 / advice.nodes


def test_weights_decide_between_patterns():
    assert ask(cases.posts(), "scan user:at", "lookup id=50").recommendation.hash == ["id"]


def test_a_lopsided_flag_is_not_monotonic():
    random = Random(1)
    rows = ({"up": n, "down": -n, "flag": random.random() < 0.9, "same": 1} for n in range(2000))
    up, down, flag, same = ask(rows).columns
    assert (up.monotonicity, down.monotonicity, same.monotonicity) == (1, -1, 0)
    assert abs(flag.monotonicity) < 0.1
    assert [c.monotonic for c in (up, down, flag, same)] == [True, True, False, False]


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(sample, "PICKED_ROWS_MAX", 100)
    monkeypatch.setattr(sample, "_BUCKET_ROWS", 300)
    monkeypatch.setattr(sample, "_CHUNK_CELLS", 500)
    monkeypatch.setattr(columns, "COUNTED_VALUES_MAX", 200)


@pytest.mark.usefixtures("little_memory")
def test_one_repeat_far_outside_the_picked_rows_is_found():
    rows = [{"id": n - 9, "kind": "a"} for n in range(3000)] + [{"id": -2.0, "kind": "b"}]
    advice = ask(rows, "lookup id")
    assert advice.columns[0].distinct == 3000
    assert set(advice.recommendation.hash + advice.recommendation.sort) == {"id", "kind"}
    assert [c.overwritten for c in advice.candidates if c.label == "--hash id:float"] == [1]


@pytest.mark.usefixtures("little_memory")
def test_heavy_values_are_found_among_more_than_can_be_counted():
    (column,) = ask({"k": "big" if n % 5 == 0 else f"k{n}"} for n in range(3000)).columns
    assert (column.distinct, column.heaviest[0].value) == (2401, "big")
    assert column.heaviest[0].share == pytest.approx(0.2, abs=0.01)


def test_rows_that_nothing_tells_apart_get_a_new_column():
    advice = ask([{"row_id": n % 7} for n in range(100)], "lookup row_id")
    assert advice.recommendation.sort == ["row_id_"]
    assert any("new column" in warning for warning in advice.warnings)


def test_decimals_and_ints_are_one_column_in_which_equal_numbers_are_one_key():
    prices = [*range(100), Decimal("0.5"), Decimal("1.00")]
    advice = ask([{"n": n, "price": price} for n, price in enumerate(prices)], "lookup price")
    assert (advice.columns[1].type, advice.columns[1].distinct) == ("decimal", 101)
    assert (advice.recommendation.hash, advice.recommendation.sort) == (["price"], ["n"])


@pytest.mark.parametrize("odd", [None, "", "x" * 500])
def test_a_column_that_a_key_would_refuse_is_indexed_instead(odd):
    rows = [{"n": n, "code": f"c{n}" if n else odd} for n in range(300)]
    chosen = ask(rows, "lookup code").recommendation
    assert (chosen.hash, chosen.indexes[0].on) == (["n"], ["code"])


@pytest.mark.parametrize(
    ("options", "shard", "policy"),
    [
        ({"expected_bytes": 10**9}, False, "dynamic"),
        ({"expected_bytes": 10**9, "rate_per_s": 50_000}, True, "proportional"),
        ({"expected_bytes": 2 * TB}, True, "proportional"),
        ({"expected_bytes": 2 * TB, "nodes": 40}, True, "fixed"),
    ],
)
def test_whether_to_shard_and_into_what(options, shard, policy):
    advice = ask(cases.files(500), "lookup id", **options)
    assert (advice.recommendation.shard, advice.recommendation.partitions.policy) == (shard, policy)
    assert any("not need to shard" in line for line in advice.recommendation.summary) != shard
    assert advice.recommendation.partitions.initial % advice.nodes == 0


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("lookup id=0", "weight"),
        ("lookup id=nan", "weight"),
        ("lookup id,id", "once"),
        ("scan a:b:c", "COLS:COL"),
        ("together ownr", "no column"),
        ("filter ownr", "did you mean 'owner'"),
    ],
)
def test_a_bad_pattern(pattern, message):
    with pytest.raises(InvalidRequest, match=message):
        ask(cases.files(10), pattern)
