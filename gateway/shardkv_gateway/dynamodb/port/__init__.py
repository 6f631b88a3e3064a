"""The DynamoDB port: HTTP in front of the translator, in a process of its own.

A router's event loop may be the controller's, and one large request can take a second to decode.
So the router only binds the port, and a child process serves it:

    supervisor    in the router: starts the child at the first connection, and again if it ends
    child         what passes between the two: the child's options, and its counts for /metrics
    __main__      the child, which ends when its input does
    serving       follows the map as a member does, and reaches the nodes' peer ports
    commands      the narrow way to the controller
    connections   accepts callers, and charges what they hold to a budget
    handler       one call: its checks, its body, and its answer or error
    answers       DynamoDB's headers, with the checksum
    signatures    checks Signature Version 4 against the tokens in the map

For example, boto3 sends `PutItem` to a secured cluster:

1. `connections` finishes the TLS handshake and opens an account for the caller.
2. `signatures` finds the token that the access key names, before any of the body is read.
3. `handler` waits for room for the body, and reads it.
4. `signatures` derives the token's secret and checks the signature.
5. The translator checks the role, and writes the row with the asyncio client. `answers` sends the
   result.

What holds throughout:

1. No byte from a caller reaches the router's process. Only commands do, at a bounded rate.
2. The child ends when the router does, however that ends. Connections that arrive while there is
   no child wait in the kernel's queue.
3. The child is a member, which nodes trust with everything. So every call is judged here, against
   the map as it is then.
4. All that callers hold is charged to one budget. A call that gets no room has done nothing, and is
   told to slow down.
5. A call on items ends when its caller hangs up, and its writes are not sent again. An SDK that
   times out sends the call anew, so each one left running would take effect too, and perhaps late.

What is left out: regions and accounts. Every caller sees the same tables, within its token's limit.
"""
