"""Where routers keep the cluster's records, and elect a controller."""
