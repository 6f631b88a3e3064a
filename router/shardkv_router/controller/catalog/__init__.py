"""Tables, indexes and tokens."""
