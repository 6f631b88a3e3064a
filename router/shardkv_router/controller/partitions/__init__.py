"""One partition: its replicas, its primary, its splits and merges."""
