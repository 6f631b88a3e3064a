"""Measures shardkv beside etcd and Valkey, and as a cluster grows. It is not in the wheel."""
