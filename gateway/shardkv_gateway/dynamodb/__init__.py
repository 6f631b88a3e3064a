"""The DynamoDB API: a stateless translator onto the asyncio client and the one expression tree.

It stores no DynamoDB JSON. An item is a row, so a table made by either API is the same table.

For example, `UpdateItem` with `SET stock = stock - :n`, if `stock >= :n`:

1. `api` finds the operation, and `shapes` decodes its request or words what is wrong with it.
2. `values` turns `{"N": "2"}` into the int 2.
3. `expressions/` compiles both texts to trees. Where DynamoDB differs from the Python client, as in
   refusing to make a missing parent, the difference is in the tree.
4. `store` finds the table's record in the map, and `views` reads it as DynamoDB would: a partition
   key, a sort key, and indexes with projections.
5. `items` sends one write. The primary tests the condition, applies the update, and holds the new
   row to the rules in the table's record, such as DynamoDB's item size.
6. A refusal comes back with a code, and `errors` gives it DynamoDB's type and words.

What holds throughout:

1. Every read is linearizable, whatever `ConsistentRead` says, and every index is synchronous.
2. SDKs resend after a 500, so a write in doubt is first sent again under its request id until its
   outcome is known.
3. A call or option that is not served is refused. Nothing pretends to succeed.

What is left out: PartiQL, keys past 400 bytes, and throttling. Capacity is reported, not enforced.
"""
