"""The router: a gateway for clients, and a candidate for the cluster's one controller.

    daemon        the process and its ports
    dashboard/    the HTTP port: a page, commands and metrics
    admin         answers questions itself, and forwards other commands to the controller
    confinement   holds a command to its token's tables
    compaction    passes a compaction's commands on to its node
    primaries     waits until every primary knows of a new name or TTL
    loop          follows the metadata store and, while elected, writes the controller's decisions
    recovery/     the ways back from lost metadata and from lost partitions
    monitoring/   what observes the cluster: status, polls, hot spots and verification
    controller/   every decision about the map, with no I/O
    metadata/     ZooKeeper, or a local file
    peers, seed   calls to other members, and the first admin token

Each imports only those below it. Start with `controller`.
"""
