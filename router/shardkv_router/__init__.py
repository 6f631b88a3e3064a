"""The routing tier."""
