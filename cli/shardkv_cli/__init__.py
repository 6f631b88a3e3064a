"""The `shardkv` command."""
