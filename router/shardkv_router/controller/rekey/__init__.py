"""Salting a key and changing the key, which are one operation: fill an heir, then switch to it."""
