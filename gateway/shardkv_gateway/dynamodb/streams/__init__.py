"""DynamoDB Streams, as a view of the change feed. Nothing is stored for a stream but its bounds.

A *stream* is a table's changes between two versions: one from when it was turned on, and one from
when it was turned off. Its *shards* divide those by the hash of the partition key. They are fixed,
and know nothing of partitions, so a split, a move or a failover changes nothing that a reader sees.

    catalog       the streams in a table's record, and turning one on or off
    positions     sequence numbers and iterators
    records       a page of one shard, from the feed
    operations    the four calls

For example, a transaction writes three items at version 50, and the second is in shard 2:

1. The feed gives the three in the order of their positions, which never changes. So that item's
   record is always change 2 of version 50, and its sequence number says just that.
2. An iterator after it reads the feed from version 49, and passes over two changes.
3. A page that reaches the present gives an iterator there, so an idle shard never falls behind.

What holds throughout:

1. Every write that is acknowledged after a stream was turned on, and before it is turned off, has
   one record, unless it left the item as it was. An item's records are in one shard, in order.
2. A page is whole, or else an error: where the history has been trimmed, a reader is told so.
3. An iterator is the whole of a reader's state, and is good at any router.

What is left out: shards never split or close while their stream is on, and a stream ends with its
table, or when that gets another key.
"""
