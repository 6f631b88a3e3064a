"""The public gRPC API: Kv, health and reflection."""
