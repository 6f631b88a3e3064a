"""What was used before a fork works in the child, and goes on in the parent."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import urllib.request

import pytest

from shardkv_deploy.testing import temporary_cluster

PRELUDE = """
import asyncio, gc, multiprocessing, os, sys, threading, uvloop, shardkv

NAME = os.environ["TABLE"]

def in_child(action):
    '''It ends as a program does, with its exit handlers and finalizers.'''
    if not (child := os.fork()):
        action()
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def sessions(driver):
    '''They are other objects after a reconnection, which retries would otherwise hide.'''
    return [link._wire for link in driver.opened._nodes._links.values()]
"""


@pytest.fixture(scope="module")
def secured():
    with temporary_cluster(nodes=1, secure=True) as cluster:
        yield cluster


@pytest.fixture
def environment(request, name):
    """That of a program, with a table of 3,000 counts. The parameter "tls" secures it."""
    is_secured = getattr(request, "param", "plain") == "tls"
    cluster = request.getfixturevalue("secured" if is_secured else "cluster")
    with cluster.connect() as db:
        table = db.create_table(name, hash="group:int", sort="id:int", partitions=12)
        table.put_many({"group": n % 100, "id": n, "count": 0} for n in range(3000))
    environment = os.environ | {"SHARDKV_CLUSTER": cluster.address, "TABLE": name}
    if is_secured:
        environment["SHARDKV_CA"] = str(cluster.secrets / "ca.pem")
        environment["SHARDKV_TOKEN"] = (cluster.secrets / "admin.token").read_text()
    return environment


plain_and_tls = pytest.mark.parametrize("environment", ["plain", "tls"], indirect=True)


@pytest.fixture
def run(environment):
    def run(script, *arguments):
        program = PRELUDE + textwrap.dedent(script)
        command = [sys.executable, "-u", "-Wignore::DeprecationWarning", "-c", program, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


@plain_and_tls
def test_a_table_a_scan_a_query_and_a_batch_go_on_in_both(run):
    script = """
        db = shardkv.connect()
        table = db.table(NAME)
        table.create_index("by_id", on="id:int", scope="local")
        scan, query = table.scan(where=[("id", ">=", 0)]), table.query("by_id", gte=0)
        seen = [next(scan)["id"]], [next(query)["id"]]
        batch = table.atomic()
        batch.update((0, 0), add={"count": 1})
        before = sessions(db._driver._on_loop)

        def go_on():
            with batch:
                pass
            scanned = seen[0] + [row["id"] for row in scan]
            queried = seen[1] + [row["id"] for row in query]
            print(table.get((0, 0))["count"], sorted(scanned) == queried == list(range(3000)))

        in_child(go_on)
        in_child(db.close)
        in_child(lambda: in_child(lambda: print(len(db.status().nodes) > 0)))
        go_on()
        print(all(before) and sessions(db._driver._on_loop) == before)
    """
    assert run(script) == ["1 True", "True", "2 True", "True"]


def test_a_bulk_write_stays_with_the_parent_when_its_rows_fork(run):
    """With such short runs, a load's rows lie in a file, which the two processes share."""
    script = """
        from shardkv.internal.loading import sorting

        sorting.RUN_BYTES = 16_000
        table, parent = shardkv.connect().table(NAME), os.getpid()

        def rows(group, then):
            for id in range(1500):
                if id == 1200:
                    if child := os.fork():
                        assert os.waitpid(child, 0)[1] == 0
                    else:
                        then()
                yield {"group": group, "id": id, "text": "x" * 200, "by": os.getpid()}

        cases = [(table.load, sys.exit), (table.load, int), (table.put_many, int)]
        for group, (write, then) in enumerate(cases, 100):
            try:
                write(rows(group, then))
            except shardkv.Error as error:
                print(os.getpid() != parent and "before a fork" in str(error))
                sys.exit()
            print(table.count(prefix=group, where=[("by", "=", parent)]))
    """
    assert run(script) == ["1500", "True", "1500", "True", "1500"]


def test_a_child_finds_a_table_that_was_made_after_the_fork(run):
    script = """
        db = shardkv.connect()
        db.table(NAME)
        made, tell = os.pipe()
        if not os.fork():
            os.read(made, 1)
            print(db.table(NAME + "2").count())
            sys.exit()
        db.create_table(NAME + "2", hash="id:int")
        os.write(tell, b".")
        assert os.wait()[1] == 0
    """
    assert run(script) == ["0"]


def test_the_adds_of_a_pools_workers_all_count(run):
    """A request id that two of them shared would make one add a retry of the other."""
    script = """
        table = shardkv.connect().table(NAME)

        def add(_):
            return table.update((0, 0), add={"count": 1})["count"]

        add(None)
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(sorted(pool.map(add, range(60), 1)) == list(range(2, 62)), add(None))
    """
    assert run(script) == ["True 62"]


@plain_and_tls
def test_a_fork_amid_other_threads_calls_loses_and_repeats_none(run):
    script = """
        table, stop, added = shardkv.connect().table(NAME), threading.Event(), []

        def add():
            added.append(table.update((0, 0), add={"count": 1}))

        def keep_adding():
            while not stop.is_set():
                add()
                with shardkv.connect() as another:
                    another.table(NAME).count(prefix=1)

        threads = [threading.Thread(target=keep_adding) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(6):
            in_child(add)
        stop.set()
        for thread in threads:
            thread.join()
        print(table.get((0, 0))["count"] - len(added))
    """
    assert run(script) == ["6"]


@pytest.mark.parametrize(
    ("environment", "loop"), [("plain", "asyncio"), ("tls", "uvloop")], indirect=["environment"]
)
def test_an_asyncio_client_goes_on_in_both(run, loop):
    script = """
        run = {"asyncio": asyncio, "uvloop": uvloop}[sys.argv[1]].run

        async def main():
            async with shardkv.aio.connect() as db:
                table = await db.table(NAME)
                await table.count()
                scan, before = table.scan(), sessions(db._driver)
                await anext(scan)

                async def go_on():
                    row = await table.update((0, 0), add={"count": 1})
                    print(row["count"], len([row async for row in scan]))

                def work():
                    run(go_on())
                    gc.collect()

                child = multiprocessing.get_context("fork").Process(target=work)
                child.start()
                child.join()
                await go_on()
                print(child.exitcode, all(before) and sessions(db._driver) == before)

        run(main())
    """
    assert run(script, loop) == ["1 2999", "2 2999", "0 True"]


def test_a_child_is_refused_its_parents_event_loop(run):
    script = """
        loop, db = asyncio.new_event_loop(), shardkv.aio.connect()
        table = loop.run_until_complete(db.table(NAME))
        if not os.fork():
            try:
                loop.run_until_complete(table.count())
            except shardkv.Error as error:
                print(error)
            os._exit(0)
        os.wait()
        print(loop.run_until_complete(table.count()))
        loop.run_until_complete(db.close())
    """
    refusal, count = run(script)
    assert ("asyncio.run" in refusal, count) == (True, "3000")


APP = """
import json, os, shardkv

table = shardkv.connect().table(os.environ["TABLE"])
table.update((0, 0), add={"count": 1})

def app(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps([os.getpid(), table.update((0, 0), add={"count": 1})["count"]]).encode()]
"""


@plain_and_tls
def test_gunicorns_workers_use_a_preloaded_table(environment, tmp_path):
    (tmp_path / "site_.py").write_text(APP)
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        # Each worker serves two requests and exits, so the master forks again and again.
        options = f"--preload --workers 2 --max-requests 2 --bind fd://{listener.fileno()}"
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), "site_:app"],
            cwd=tmp_path,
            env=environment | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
    try:
        workers, counts = zip(*(json.load(fetch(url, timeout=60)) for _ in range(6)), strict=True)
    finally:
        server.terminate()
        log = server.communicate()[1]
    assert counts == tuple(range(2, 8)), log
    assert len(set(workers)) >= 3
    assert ("Traceback" in log, server.returncode) == (False, 0), log
