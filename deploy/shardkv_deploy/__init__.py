"""Ways to run a cluster."""
