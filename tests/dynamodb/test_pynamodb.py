"""An application on an object mapper, with nothing set but its endpoint."""

from datetime import UTC, datetime, timedelta

import pytest
from pynamodb import attributes as a
from pynamodb.connection import Connection
from pynamodb.exceptions import PutError, TransactWriteError
from pynamodb.indexes import (
    AllProjection,
    GlobalSecondaryIndex,
    KeysOnlyProjection,
    LocalSecondaryIndex,
)
from pynamodb.models import Model
from pynamodb.transactions import TransactGet, TransactWrite

from tests.dynamodb.clients import DUMMY

START = datetime(2024, 1, 1, tzinfo=UTC)


def model_at(url):
    class ByAuthor(GlobalSecondaryIndex):
        class Meta:
            projection = AllProjection()

        author = a.UnicodeAttribute(hash_key=True)
        views = a.NumberAttribute(range_key=True)

    class ByViews(LocalSecondaryIndex):
        class Meta:
            projection = KeysOnlyProjection()

        forum = a.UnicodeAttribute(hash_key=True)
        views = a.NumberAttribute(range_key=True)

    class Post(Model):
        class Meta:
            table_name, host, region, billing_mode = "posts", url, "eu-west-1", "PAY_PER_REQUEST"
            aws_access_key_id, aws_secret_access_key = DUMMY.values()

        forum = a.UnicodeAttribute(hash_key=True)
        posted = a.UTCDateTimeAttribute(range_key=True)
        author = a.UnicodeAttribute(null=True)
        views = a.NumberAttribute(default=0)
        tags = a.UnicodeSetAttribute(null=True)
        notes = a.ListAttribute(default=list)
        version = a.VersionAttribute()
        by_author, by_views = ByAuthor(), ByViews()

    return Post


def test_a_forum(cluster, monkeypatch):
    for variable in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(variable, "/dev/null")
    monkeypatch.setenv("NO_PROXY", "*")
    post, days = model_at(cluster.dynamodb), [START + timedelta(days=n) for n in range(30)]
    assert not post.exists()
    post.create_table(wait=True)
    with post.batch_write() as batch:
        for n, day in enumerate(days):
            batch.save(post("python", day, author="ann" if n % 2 else None, views=n * 1.5))
    assert post.count("python", post.posted >= days[10], post.views < 30) == 10
    assert [p.views for p in post.by_author.query("ann", post.views > 38, page_size=1)] == [
        40.5,
        43.5,
    ]
    assert next(post.by_views.query("python", scan_index_forward=False)).posted == days[-1]
    assert len(list(post.batch_get(("python", day) for day in days))) == 30

    first, stale = post.get("python", days[0]), post.get("python", days[0])
    first.update(
        [post.views.add(2), post.tags.add({"new"}), post.notes.set(post.notes.append(["a"]))]
    )
    assert (first.views, first.tags, first.notes, first.version) == (2, {"new"}, ["a"], 1)
    with pytest.raises(PutError, match="ConditionalCheckFailed"):
        stale.save()

    connection = Connection(host=cluster.dynamodb, region="eu-west-1", **DUMMY)
    with pytest.raises(TransactWriteError) as caught, TransactWrite(connection=connection) as tx:
        tx.save(post("rust", START))
        tx.update(stale, [post.views.set(0)])
    assert [r and r.code for r in caught.value.cancellation_reasons] == [
        None,
        "ConditionalCheckFailed",
    ]
    with TransactWrite(connection=connection) as tx:
        tx.save(post("rust", START))
        tx.update(first, [post.views.set(post.views - 1)])
    with TransactGet(connection=connection) as tx:
        futures = [tx.get(post, forum, START) for forum in ("python", "rust")]
    assert [future.get().views for future in futures] == [1, 0]
    post.delete_table()
    assert not post.exists()
