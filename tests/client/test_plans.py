"""Plans, through the typed calls of both clients."""

import asyncio

import pytest

import shardkv


@pytest.fixture
def posts(db, name):
    table = db.create_table(name, hash="user:str", sort="id:int", partitions=2)
    table.put_many({"user": "ada", "id": n, "text": "x" * 1000} for n in range(100))
    return table


def test_a_plan_is_proposed_steered_and_waited_for(db, posts):
    plan = db.plan_rekey(posts.name, range="id:int", split_at=[50])
    assert isinstance(plan, shardkv.PlanInfo)
    assert db.plan(plan.id).state == "proposed"
    assert plan.id in [each.id for each in db.plans()]
    with pytest.raises(TimeoutError, match=f"plan {plan.id} is still proposed"):
        db.wait_for_plan(plan.id, timeout=0)

    assert db.approve_plan(plan.id, rate=1000).rate == 1000
    assert db.pause_plan(plan.id).state == "paused"
    assert db.throttle_plan(plan.id, 50_000_000).rate == 50_000_000
    assert db.resume_plan(plan.id).state == "running"
    seen = []
    done = db.wait_for_plan(plan.id, progress=seen.append)

    assert (done.state, seen[-1]) == ("done", done)
    assert "@" in done.approved_by
    rekeyed = db.table(posts.name)
    assert rekeyed.get(7)["user"] == "ada"
    assert len(rekeyed.partitions()) == 2


def test_waiting_for_a_cancelled_plan_raises(db, posts):
    plan = db.plan_replicas(posts.name, 2)
    assert db.cancel_plan(plan.id).state == "cancelled"
    with pytest.raises(shardkv.Error, match=f"plan {plan.id} is cancelled"):
        db.wait_for_plan(plan.id)
    assert {len(each.replicas) for each in posts.partitions()} == {3}


def test_with_asyncio(cluster, db, posts):
    async def salt():
        async with shardkv.aio.connect(cluster.address) as client:
            plan = await client.plan_salt(posts.name, "ada", buckets=2)
            await client.approve_plan(plan.id)
            await client.wait_for_plan(plan.id)
            return (await client.table(posts.name)).record.salts

    (salted,) = asyncio.run(salt())
    assert len(salted.buckets) == 2
    assert posts.count(prefix="ada") == 100


def test_bad_requests_make_no_plan(db, posts):
    before = len(db.plans())
    with pytest.raises(shardkv.NotFound, match="node9"):
        db.plan_rebalance(drain="node9")
    with pytest.raises(shardkv.NotFound):
        db.approve_plan(1 << 40)
    with pytest.raises(TypeError, match="replicas"):
        db.plan_rekey(posts.name, hash="id:int", replicas=2)
    for call in (
        lambda: db.plan_rebalance(by="weight"),
        lambda: db.plan_replicas(posts.name, 0),
        lambda: db.plan_replicas(posts.name, "2"),
        lambda: db.plan_salt(posts.name, ("ada", 1), buckets=2),
        lambda: db.plan_salt(posts.name, "ada", buckets=0),
        lambda: db.plan_rekey(posts.name),
        lambda: db.plan("1"),
    ):
        with pytest.raises(shardkv.InvalidRequest):
            call()
    assert len(db.plans()) == before
