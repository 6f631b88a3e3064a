"""Breaks a throwaway cluster under load, and checks what its clients saw."""
