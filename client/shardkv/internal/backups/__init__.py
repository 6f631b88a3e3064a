"""Copying tables into a directory, and loading them from it."""
