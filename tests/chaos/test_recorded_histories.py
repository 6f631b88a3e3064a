"""The checkers against histories whose verdicts are known.

Those of registers are from anishathalye/porcupine (MIT), whose etcd logs were recorded with Jepsen.
Those of transactions are from ligurio/elle-cli (EPL-2.0). SHARDKV_TEST_DATA names the folder that
holds `histories/`.
"""

import json
import os
import re
from collections import defaultdict
from pathlib import Path

import pytest

from shardkv_deploy.chaos.linearizability import Operation, find_violation
from shardkv_deploy.chaos.serializability import Append, Read, Transaction, find_anomaly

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


def edn_events(text):
    """Enough of EDN for a history: a map on each line, of keywords, numbers and vectors."""
    for line in text.splitlines():
        line = re.sub(r"(?<=[{,]) ?:(\w+) ", r'"\1":', line).replace("nil", "null")
        line = re.sub(r":([a-z]+)", r'"\1"', line)
        yield json.loads(re.sub(r'(?<=[\w"\]]) +(?=[\w"\[])', ",", line))


def list_append_history(path):
    read = edn_events if path.suffix == ".edn" else json.loads
    history, starts = [], {}
    for event in read(path.read_text()):
        if event["type"] == "invoke":
            starts[event["process"]] = event["index"]
            continue
        assert event["type"] == "ok"
        steps = [
            Append(key, value) if function == "append" else Read(key, tuple(value))
            for function, key, value in event["value"]
        ]
        history.append(Transaction(steps, "committed", starts[event["process"]], event["index"]))
    return history


@pytest.mark.parametrize(
    ("file", "name", "starts"),
    [("paper-example.json", "G-single", {2, 4, 6}), ("list-append-gh-30.edn", "G2-item", {2, 3})],
)
def test_list_append_verdicts(file, name, starts):
    anomaly = find_anomaly(list_append_history(Path(DATA, "histories/transactions", file)))
    assert (anomaly.name, {each.start for each in anomaly.transactions}) == (name, starts)
