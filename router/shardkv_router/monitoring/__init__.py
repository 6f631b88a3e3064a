"""What observes the cluster."""
