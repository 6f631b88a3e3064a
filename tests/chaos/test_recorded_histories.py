"""The checker against the histories of anishathalye/porcupine (MIT), whose verdicts are known.

The etcd logs among them were recorded with Jepsen. SHARDKV_TEST_DATA names the folder that holds
`histories/`.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

import pytest

from shardkv_deploy.chaos.linearizability import Operation, find_violation

DATA = os.environ.get("SHARDKV_TEST_DATA")
pytestmark = pytest.mark.skipif(
    not DATA, reason="it reads outside data: name its folder in SHARDKV_TEST_DATA"
)

EMPTY = 95
LINEARIZABLE = {2, 5, 7, 18, 25, 31, 38, 45, 48, 49, 51, 53, 56, 67, 75, 76, 80, 87, 92}
LINEARIZABLE |= {98, 100, 101, 102, EMPTY}


class Register:
    initial = "nil"

    def only_reads(self, op):
        return op.call[0] == "read" or op.result == "fail"

    def step(self, state, op):
        match op.call:
            case ("read", _):
                return state if op.result == state else None
            case ("write", value):
                return value
            case ("cas", old, _) if op.result == "fail":
                return state if state != old else None
            case ("cas", old, new):
                return new if state == old else None


class Text:
    initial = ""

    def only_reads(self, op):
        return op.call[0] == "get"

    def step(self, state, op):
        match op.call:
            case ("get", _):
                return state if op.result == state else None
            case ("put", value):
                return value
            case ("append", value):
                return state + value


def jepsen_history(path):
    history, running = [], {}
    for time, line in enumerate(path.read_text().splitlines()):
        client, kind, function, *values = re.findall(r"[\w-]+", line.partition(" - ")[2])
        if kind == "invoke":
            running[client] = (function, *values), time
        elif values != ["timed-out"]:
            call, start = running.pop(client)
            result = values[0] if function == "read" else kind
            history.append(Operation(call, result, start, time, client))
        else:
            call, start = running.pop(client)
            history.append(Operation(call, None, start, None, client))
    return history + [Operation(call, None, start, None) for call, start in running.values()]


def kv_histories(path):
    event = r'\{:process (\d+), :type :(\w+), :f :(\w+), :key "(.*)", :value (?:nil|"(.*)")\}'
    histories, running = defaultdict(list), {}
    for time, line in enumerate(path.read_text().splitlines()):
        client, kind, function, key, value = re.fullmatch(event, line).groups("")
        if kind == "invoke":
            running[client] = (function, value), time
        else:
            call, start = running.pop(client)
            histories[key].append(Operation(call, value, start, time, client))
    assert not running
    return histories


@pytest.mark.parametrize("number", range(103))
def test_jepsen_verdicts(number):
    history = jepsen_history(Path(DATA, f"histories/jepsen/etcd_{number:03}.log"))
    assert bool(history) == (number != EMPTY)
    assert (find_violation(Register(), history) is None) == (number in LINEARIZABLE)


@pytest.mark.parametrize("verdict", ["ok", "bad"])
@pytest.mark.parametrize("clients", ["c01", "c10", "c50"])
def test_kv_verdicts(clients, verdict):
    histories = kv_histories(Path(DATA, f"histories/kv/{clients}-{verdict}.txt"))
    assert histories
    bad = any(find_violation(Text(), history) for history in histories.values())
    assert bad == (verdict == "bad")
