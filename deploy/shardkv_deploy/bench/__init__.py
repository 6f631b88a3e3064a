"""Benchmarks: of any cluster, beside etcd and Valkey, and as a cluster grows."""
