"""The public gRPC API: Kv, health and reflection. `kv.proto` is its reference.

Kv translates messages to calls of the client library, which routes and retries them. It runs in
every node, on the loop that replicates, so no caller may take much of its time or memory.

For example, an `Update` goes like this.

1. `tunnel` passes the connection's bytes to `server`, and charges them to the port's budget.
2. `calls` checks the token's role, reads the request, and finds its handler in `kv`.
3. `writes` decodes it with `requests`. `drafting` makes the draft that the Python client would,
   with `values` and `expressions`, and the decoded message is dropped before any wait.
4. The client's dispatcher sends it, together with other callers' writes.
5. The row goes back through `values`, or the error through `statuses`.

`reads`, `history` and `transactions` have the other handlers.

What holds throughout:

1. Nothing outlives its call. Cursors, versions, request ids and `read_tokens` are the caller's to
   keep, so any server can take the next call, and a caller that dies leaves nothing behind.
2. Lists are counted before their items are converted, and long work gives way between rows.
3. A read with no room for its reply is dropped and made again. A write cannot be, so it leaves out
   the rows that it would return.
4. A deadline or a cancellation cancels the handler, and with it every retry.

What is left out: tables and indexes are made with the command line or the Python client.
"""
