"""What only shows in a fresh interpreter: imports, hash seeds and exits."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, sys
environment = dict(os.environ)
import shardkv
table = sys.argv[1]
"""


@pytest.fixture
def run(cluster, make_table):
    table = make_table(hash="id:str")
    table.put({"id": "ada"})

    def run(script, **environment):
        done = subprocess.run(
            [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script), table.name],
            env=os.environ | {"SHARDKV_CLUSTER": cluster.address} | environment,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


def test_keys_are_found_whatever_the_hash_seed(run):
    run(
        "shardkv.connect().table(table).put_many([{'id': '123'}, {'id': 'größe'}])",
        PYTHONHASHSEED="1",
    )
    script = "print(all(shardkv.connect().table(table).get_many(['123', 'größe'])))"
    assert run(script, PYTHONHASHSEED="2") == ["True"]


def test_importing_the_library_loads_no_client_and_changes_no_variable(run):
    script = """
        print(sorted({"asyncio", "ssl", "uvloop", "shardkv.aio"} & sys.modules.keys()))
        print(set(shardkv.__all__) - set(dir(shardkv)), hasattr(shardkv, "conect"))
        shardkv.connect().table(table).get("ada")
        print([name for name in sys.modules if "internal.backups" in name or ".loading" in name])
        print(dict(os.environ) == environment)
    """
    assert run(script) == ["[]", "set() False", "[]", "True"]


def test_the_library_loads_no_grpc_and_nothing_of_the_servers_or_the_command_line(run):
    script = """
        db = shardkv.connect()
        db.table(table).put({"id": "bob"})
        assert db.status().nodes and len(list(db.table(table).scan())) == 2
        unwanted = {"grpc", "google.protobuf", "shardkv_gateway", "lmdb", "kazoo", "rich", "click"}
        print(sorted(unwanted & sys.modules.keys()))
    """
    assert run(script) == ["[]"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists native threads")
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_client_starts_none_of_libuvs_threads(run, cluster, host):
    """They never end, and a forked child can crash as it exits, in joining them."""
    script = """
        import uvloop

        with shardkv.connect(route="any") as db:
            db.table(table).get("ada")
        print(len(os.listdir("/proc/self/task")) >= 200)
        loop = uvloop.new_event_loop()
        loop.run_until_complete(loop.getaddrinfo("localhost", 0))
        loop.close()
        print(len(os.listdir("/proc/self/task")) >= 200)
    """
    address = cluster.address.replace("127.0.0.1", host)
    assert run(script, SHARDKV_CLUSTER=address, UV_THREADPOOL_SIZE="200") == ["False", "True"]


def test_one_event_loop_after_another_is_quiet(run):
    script = """
        import asyncio

        async def count():
            async with shardkv.aio.connect() as db:
                return await (await db.table(table)).count()

        print({asyncio.run(count()) for _ in range(5)})
    """
    assert run(script) == ["{1}"]
