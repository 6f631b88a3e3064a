"""Transfers on three stores, and what a unique index costs. This is `make bench-transactions`."""
