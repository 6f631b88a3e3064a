"""Secondary indexes: making them, querying them and checking them."""
