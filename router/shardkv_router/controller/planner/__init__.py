"""The planner: a pure, deterministic function from a census and a goal to the steps of a plan."""

from shardkv_router.controller.partitions.statistics import Usage
from shardkv_router.controller.planner.design import design
from shardkv_router.controller.planner.model import ClusterModel, DiskSpace, Goal, Move, Step

__all__ = ["ClusterModel", "DiskSpace", "Goal", "Move", "Step", "Usage", "design"]
