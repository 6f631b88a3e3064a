"""The one transport. Clients, nodes and routers say everything to each other through it.

**A wire** (`wire`) is a TCP connection that carries frames: four bytes of length, and that much
MessagePack. It is for one service (`shardkv_proto.protocol.Service`), which the caller names as it
dials (`dialing`):

    caller                                         server
    the byte S, and TLS if the cluster has it  ->
    Hello("command", protocol and token)       ->
                                               <-  Greeting: a welcome, or why not
    Call(b'{"type": "DropTable", ...}')        ->
                                               <-  ["", answer], or ["NotFound", "no table ..."]
    hangs up

A wire is used in one of three ways.

- **A stream** (`streams`) is messages both ways, for a task that awaits each. The map (`feed`),
  heartbeats and clock readings are streams. An error that the server raises is raised in the
  caller, and a caller that hangs up cancels the server's work.
- **A call** (`commands`), as above, is a stream of one command and one answer.
- **A session** (`link`) carries the reads and writes of many callers, and pairs them with their
  replies by id. It hands each frame to a callback, since waking a task costs more than most reads.
  Replication between nodes does the same.

What holds throughout:

1. *Not applied* is never confused with *in doubt*. Nothing is sent before the greeting, so what
   fails earlier is `Unavailable`, or `RETRY` in a session. What fails later is `OutcomeUnknown`, or
   `IN_DOUBT`.
2. A process that ends is noticed at once, by its closed connection. One that is frozen or cut off
   is noticed by its silence, since both ends send an empty frame every second. Silence is counted
   in the listener's own beats, so a process that was itself paused blames nobody.
3. Each frame's size is checked before it is buffered.
4. There is no native thread and no state outside Python. A forked child lets go of the sockets
   that it inherited at once, and without a word on them (`sockets`).

What is left out: a call has no deadline but its caller's `asyncio.timeout`, and is never retried
here. Calls share no connection: they are rare, and one each needs no ids and no flow control beyond
TCP's. Nothing here listens; `shardkv_gateway` is the other end.
"""
