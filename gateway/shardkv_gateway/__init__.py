"""What any server offers, so that every node and router is a way into the whole cluster.

A server has two ports (`ports`). The client port takes TLS and tokens. The peer port takes only
callers with a member's certificate, and trusts them with everything. So a request is judged once,
where it enters, and whatever is passed on goes to a peer port.

For example, a client sends node1 a write for a row whose primary is node2:

1. `listener` accepts the connection and opens an account for it (`budget`). The first byte says
   that it is a wire (`accepted`), and the hello that it is for a session.
2. `tokens` checks the caller's release, and finds its token in the map.
3. `session` reads the request, and charges its size to the account.
4. `gateway` checks that the token's role may write. The request names node2, so it is relayed to
   that node's peer port, and the reply goes back the same way.

The map, commands and the services of members are `streams`, whose handlers are plain coroutines.
A connection that does not begin as a wire is passed to `grpc/`, the API for other languages, which
routes its calls with the client library. `web` is the HTTP port, for `metrics` and the dashboard.
Both stand behind the same tokens. So does `dynamodb/`, which a router may serve
on a port of its own.

What holds throughout:

1. Every action needs the admin role unless `shardkv_proto.access` lists it, and a token's sessions
   and streams end when it is revoked or expires. One that is limited to some tables is shown no
   others, and its requests for them are refused (`confinement`).
2. The hashes of tokens leave only by the peer port.
3. All that a port holds for its callers is charged to one budget. What has no room is refused in
   a way that says whether it took effect, and a caller that stalls is cut off.
4. Whatever a caller sends costs no more than its own connection.
5. A request is relayed at most once, since a link checks which node it has reached.
6. No step of a client's range deletion goes on until the audit trail has it (`recorder`).

What is left out: a gateway neither stores nor decides. A node gives it a function that answers
requests, and a router one that answers commands.
"""
