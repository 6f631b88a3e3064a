"""The workloads of `shardkv bench`, and the driver that runs them on any store."""
