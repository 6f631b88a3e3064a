"""How patient the controller is. Every router of a cluster should be given the same."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    dead_after_s: float = 120.0  # A node is down so long before a plan replaces its copies.
    approve_after_s: float = 30.0  # Under the auto policy, a proposal waits so long.
    merge_after_s: float = 30.0  # Neighbours are small and cold so long before they merge.
    split_load: float = 1_000.0  # Operations a second, above which a partition may split.
