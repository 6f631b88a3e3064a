"""The controller's core: every decision about the map, with no I/O, clock or randomness."""

from shardkv_router.controller.core import Controller, ControllerCommand, Decision
from shardkv_router.controller.edit import WRITE_BYTES_MAX
from shardkv_router.controller.members.liveness import TICK_S, Refusal
from shardkv_router.controller.settings import Settings

__all__ = [
    "TICK_S",
    "WRITE_BYTES_MAX",
    "Controller",
    "ControllerCommand",
    "Decision",
    "Refusal",
    "Settings",
]
