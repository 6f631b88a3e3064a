"""What clients do during a run. Each workload has its own tables, and judges its own history."""

from shardkv_deploy.chaos.workloads.appends import Appends
from shardkv_deploy.chaos.workloads.bank import Bank
from shardkv_deploy.chaos.workloads.base import Caller, Workload
from shardkv_deploy.chaos.workloads.counters import Counters
from shardkv_deploy.chaos.workloads.dynamodb import DynamoDb
from shardkv_deploy.chaos.workloads.history import History
from shardkv_deploy.chaos.workloads.indexes import Indexes
from shardkv_deploy.chaos.workloads.inserts import Inserts
from shardkv_deploy.chaos.workloads.registers import Registers
from shardkv_deploy.chaos.workloads.scans import Scans

__all__ = ["WORKLOADS", "Caller", "Workload"]

WORKLOADS: dict[str, type[Workload]] = {
    "registers": Registers,
    "counters": Counters,
    "inserts": Inserts,
    "appends": Appends,
    "bank": Bank,
    "scans": Scans,
    "indexes": Indexes,
    "history": History,
    "dynamodb": DynamoDb,
}
