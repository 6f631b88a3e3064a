"""The files of docs/recipes.md, as they are written, under races and failures."""

import http.client
import importlib
import json
import os
import shlex
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from operator import itemgetter
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import shardkv
from shardkv.internal.requests.calls import WriteCall
from shardkv.internal.requests.commits import CommitCall
from shardkv_proto.encoding.versions import time_of
from shardkv_proto.operations import Status
from shardkv_proto.requests import Reply
from tests.cli.running import Shell
from tests.docs.manual import blocks, lines
from tests.waiting import wait_until

PAGE = "docs/recipes.md"
FILES = {code.split()[1]: code for code in blocks(PAGE, "python")}  # Each opens with its name.
COMMANDS = [line for block in blocks(PAGE, "sh") for line in lines(block)]


def commands(program):
    return [shlex.split(line) for line in COMMANDS if line.startswith(f"{program} ")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    for name, code in FILES.items():
        (folder / name).write_text(code)
    return folder


@pytest.fixture(scope="module")
def recipes(folder):
    names = ["shop", "accounts", "worker", "report", "undelete"]
    assert {f"{name}.py" for name in [*names, "app", "test_shop"]} == FILES.keys()
    with pytest.MonkeyPatch.context() as patched:
        patched.syspath_prepend(folder)
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


@pytest.fixture
def shop(recipes, db):
    shop = recipes.shop.Shop(db)
    shop.prices.put_many([{"sku": "mug", "cents": 900}, {"sku": "pen", "cents": 100}])
    shop.stock.put_many([{"sku": "mug", "left": 5}, {"sku": "pen", "left": 10_000}])
    shop.wallets.put_many({"user": user, "cents": 10_000} for user in ("ada", "bob"))
    return shop


@pytest.fixture
def start(cluster, folder):
    """Starts a Python program among the recipes, which is killed after the test."""
    environment = {name: value for name, value in os.environ.items() if "SHARDKV_" not in name}
    environment |= {"SHARDKV_CLUSTER": cluster.address}
    environment |= dict.fromkeys(["HOME", "XDG_RUNTIME_DIR"], str(folder))  # gunicorn writes there.
    started = []

    def start(*arguments, **options):
        command = [sys.executable, *arguments]
        started.append(subprocess.Popen(command, cwd=folder, env=environment, **options))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def side_by_side(call, arguments):
    """What each call returned or raised."""
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(call, each) for each in arguments]
    return [future.exception() or future.result() for future in futures]


@contextmanager
def losing_one(what, kind=CommitCall):
    """The next write ends in a real OutcomeUnknown: its "request" is lost, or its "answer"."""
    method = "_requests" if what == "request" else "_answered"
    real, lost = getattr(kind, method), []

    def lose(call, items, *reply):
        if lost or (reply and set(reply[0].statuses) != {Status.OK}):
            return real(call, items, *reply)
        lost.append(call)
        call._refused(items, Reply(Status.IN_DOUBT, "lost"))
        call.fail(shardkv.Unavailable("no answer"))
        return []

    with patch.object(kind, method, lose):
        yield
    assert lost


def holdings(shop):
    """Mugs left, Ada's money, and the number of orders."""
    return shop.stock.get("mug")["left"], shop.wallets.get("ada")["cents"], shop.orders.count()


def test_a_checkout_sells_only_what_there_is_and_each_order_once(recipes, shop):
    clicks = [str(number // 2) for number in range(16)]  # Each order is sent twice at once.
    results = side_by_side(lambda id: shop.checkout("ada", id, {"mug": 1}), clicks)

    refused = [str(each) for each in results if isinstance(each, recipes.shop.Refused)]
    assert refused == ["not enough mug"] * 6
    assert [each["cents"] for each in results if isinstance(each, dict)] == [900] * 10
    assert holdings(shop) == (0, 5_500, 5)


def test_a_refused_checkout_says_why_and_takes_nothing(recipes, shop):
    shop.prices.put({"sku": "hat", "cents": 1})  # It has never been in stock.
    for user, basket, reason in [
        ("ada", {"pen": 1, "mug": 6}, "not enough mug"),
        ("ada", {"mug": 1, "pen": 100}, "not enough money"),
        ("eve", {"mug": 1}, "not enough money"),
        ("ada", {"mug": 1, "hat": 1}, "not enough hat"),
        ("ada", {"mug": 1, "car": 1}, "we do not sell car"),
        ("ada", {"mug": -1}, "at least one"),
        ("ada", {"mug": 0.5}, "at least one"),
        ("ada", {}, "at least one"),
    ]:
        with pytest.raises(recipes.shop.Refused, match=reason):
            shop.checkout(user, "1", basket)
    assert holdings(shop) == (5, 10_000, 0)


def test_a_checkout_in_doubt_finds_out(shop):
    with losing_one("answer"):
        assert shop.checkout("ada", "1", {"mug": 1})["cents"] == 900
    with losing_one("request"), pytest.raises(shardkv.Unavailable, match="not placed"):
        shop.checkout("ada", "2", {"mug": 1})
    assert holdings(shop) == (4, 9_100, 1)

    for id in "12":
        shop.checkout("ada", id, {"mug": 1})
    assert holdings(shop) == (3, 8_200, 2)


def test_an_email_has_one_account(recipes, db):
    accounts, taken = recipes.accounts.Accounts(db), recipes.accounts.EmailTaken
    results = side_by_side(accounts.sign_up, ["ada@example.com", " Ada@Example.com"] * 4)
    (ada,) = [each for each in results if not isinstance(each, taken)]
    assert accounts.find("ADA@example.com") == ada

    for lost in ("answer", "request"):
        with losing_one(lost, WriteCall):
            other = accounts.sign_up(f"{lost}@example.com")
        assert accounts.find(f"{lost}@example.com") == other
    with pytest.raises(taken):
        accounts.change_email(other["id"], "ada@example.com")
    accounts.change_email(ada["id"], "lovelace@example.com")
    accounts.change_email(other["id"], "ada@example.com")
    assert accounts.find("ada@example.com")["id"] == other["id"]
    assert (accounts.table.count(), accounts.find("request@example.com")) == (3, None)


def add_orders(shop, ids):
    shop.orders.put_many({"user": f"u{id % 7}", "id": str(id), "cents": id + 1} for id in ids)


def is_caught_up(worker):
    wanted = Counter()
    for order in worker.orders.scan():
        wanted[order["user"]] += order["cents"]
    return Counter({row["user"]: row["cents"] for row in worker.spend.scan()}) == wanted


def test_a_worker_that_is_killed_counts_each_change_once(recipes, db, shop, start):
    watcher = recipes.worker.Worker(db)
    add_orders(shop, range(50))
    first = start("worker.py")
    wait_until(lambda: is_caught_up(watcher))

    add_orders(shop, range(50, 1_500))  # More than one transaction holds.
    first.kill()
    shop.orders.delete_range(prefix="u3")
    shop.orders.update(("u1", "1"), set={"cents": 77})
    start("worker.py")
    wait_until(lambda: is_caught_up(watcher))
    watcher.resume(follow=False)  # Nothing is left over, to be counted again.
    assert is_caught_up(watcher)


def test_a_worker_survives_doubt_a_rival_and_lost_history(recipes, cluster, db, shop):
    worker, rival = recipes.worker.Worker(db), recipes.worker.Worker(db)
    worker.resume(follow=False)
    for id, lost in enumerate(["answer", "request"]):
        add_orders(shop, [id])
        with losing_one(lost), pytest.raises(recipes.worker.PASSING):
            worker.resume(follow=False)
        with patch.object(worker, "recount", None):  # It must go on from its cursor.
            worker.resume(follow=False)
        assert is_caught_up(worker)

    behind = worker.progress.get("spend")["cursor"]
    add_orders(shop, [2])
    rival.resume(follow=False)
    with pytest.raises(recipes.worker.PASSING):
        worker.apply_changes(behind, follow=False)
    assert is_caught_up(worker)

    Shell().run(f"table alter orders --history 1s --cluster {cluster.address}")
    shop.orders.delete_range(prefix="u0")
    add_orders(shop, [3])
    cursor = worker.progress.get("spend")["cursor"]

    def is_gone():
        try:
            list(shop.orders.changes(since=cursor, follow=False))
        except shardkv.HistoryGone:
            return True

    wait_until(is_gone)
    worker.resume(follow=False)
    assert not is_caught_up(worker)
    worker.resume(follow=False)
    assert is_caught_up(worker)


def test_a_report_adds_up_during_checkouts(recipes, db, shop):
    before = recipes.report.report(db)
    count = shardkv.Table.count

    def sell_between_reads(table, **options):
        shop.checkout("bob", "2", {"mug": 1})
        return count(table, **options)

    shop.checkout("ada", "1", {"pen": 3})
    with patch.object(shardkv.Table, "count", sell_between_reads):
        during = recipes.report.report(db)

    figures = itemgetter("orders", "spent", "unspent")
    assert figures(during) == (1, 300, 19_700)
    assert figures(recipes.report.report(db)) == (2, 1_200, 18_800)
    assert recipes.report.report(db, at=before["as_of"]) == before
    with pytest.raises(shardkv.HistoryGone):
        recipes.report.report(db, at=timedelta(days=1))


def test_undeleting_restores_only_the_mistake(recipes, db, shop):
    orders, undelete = shop.orders, recipes.undelete.undelete

    def put(id, cents=1, **options):
        return time_of(orders.put({"user": "ada", "id": id, "cents": cents}, **options))

    for id in ("earlier", "plain", "made again", "made and deleted again"):
        put(id)
    put("expiring", ttl="1h")
    expires_at = orders.get(("ada", "expiring")).expires_at
    orders.delete(("ada", "earlier"))
    after = time_of(orders.put({"user": "bob", "id": "later"}))
    orders.delete_range(prefix="ada")
    until = put("made again", cents=2)
    put("made and deleted again")
    orders.delete_many([("ada", "made and deleted again"), ("bob", "later")])

    with losing_one("answer", WriteCall), pytest.raises(shardkv.OutcomeUnknown):
        undelete(orders, after, until)
    restored, in_use = undelete(orders, after, until)

    assert (len(restored), in_use) == (1, [])
    assert {row["id"]: (row["cents"], row.expires_at) for row in orders.scan()} == {
        "plain": (1, None),
        "expiring": (1, expires_at),
        "made again": (2, None),
    }
    assert undelete(orders, after, until) == ([], [])


def test_the_commands_before_undeleting(cluster, shop):
    longer, find = commands("shardkv")
    since = shop.orders.put({"user": "ada", "id": "1"})
    shop.orders.delete(("ada", "1"))
    shell = Shell(SHARDKV_CLUSTER=cluster.address)
    shell.run(shlex.join(longer[1:]))
    (change,) = shell.rows(shlex.join(find[1:]).replace("5m", str(since)))
    assert change["kind"] == "delete"


def test_gunicorn_serves_checkouts(shop, start):
    ((_, *options),) = commands("gunicorn")
    ((*_, body, url),) = commands("curl")
    address = options[options.index("--bind") + 1]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, number = listener.getsockname()[1], listener.fileno()
        options[options.index(address)] = f"fd://{number}"
        server = start("-m", "gunicorn", *options, pass_fds=[number])

    def put(path, body=body):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("PUT", path, body, {"Content-Type": "application/json"})
            answer = connection.getresponse()
            return answer.status, json.load(answer)

    order = {"user": "ada", "id": "1", "basket": {"mug": 2}, "cents": 1_800}
    assert side_by_side(put, [url.partition(address)[2]] * 8) == [(200, order)] * 8
    assert put("/users/ada/orders/2", '{"mug": 4}') == (409, {"error": "not enough mug"})
    assert put("/users/ada/orders/2", "[]")[0] == put(f"/users/ada/orders/{'x' * 500}")[0] == 400
    assert holdings(shop) == (3, 8_200, 1)
    server.terminate()
    assert server.wait() == 0


def test_pytest_runs_the_applications_tests(start):
    (command,) = commands("pytest")
    output = start("-m", *command, stdout=subprocess.PIPE, text=True).communicate()[0]
    assert "3 passed" in output, output
