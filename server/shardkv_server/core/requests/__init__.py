"""Checking, evaluating and answering what clients ask."""
