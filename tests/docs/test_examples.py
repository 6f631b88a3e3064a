"""Each page's examples run as they are written, on a throwaway cluster.

Addresses and the numbers of plans are changed, questions are answered, and `psql` is left out.
Whatever does not run here is still parsed, in test_reference.py.
"""

import ast
import asyncio
import gzip
import inspect
import os
import re
import shutil
import subprocess
import sysconfig
from datetime import UTC, datetime, timedelta

import pytest

import shardkv
from shardkv_cli.commands.demo import DATA
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.v1 import kv_pb2
from tests.cli.running import Shell
from tests.docs.manual import PAGES, blocks, is_synopsis, lines

NOT_RUN = {
    r"^(make|source|\.venv/bin/python|python -m) ": "builds, tests or measures the project",
    r"^shardkv (chaos|bench)\b": "takes minutes",
    r"^shardkv (demo|up|down|local|recover)\b": "needs a cluster of its own",
    r"^curl ": "needs curl",
    r"^pip ": "installs packages",
    r"^export AWS_": "would name a server other than the test's own",
}
PAGES_NOT_RUN = {
    "docs/compose.md": "needs Docker",
    "docs/deploy.md": "needs several machines",
    "docs/recipes.md": "test_recipes.py runs it",
}

NOW = datetime(2013, 1, 5, 12, tzinfo=UTC)
FLIGHT = {"time_hour": NOW, "flight": 1, "dest": "SFO", "dep_delay": 300, "tailnum": "N14228"}
TABLES = {
    "flights": (
        {"hash": "carrier:str", "sort": "time_hour:timestamp:desc,flight:int"},
        [FLIGHT | {"carrier": carrier} for carrier in ("UA", "OO")],
    ),
    "weather": ({"range": "origin:str,time_hour:timestamp"}, [{"origin": "JFK", "time_hour": NOW}]),
    "planes": ({"hash": "tailnum:str"}, []),
    "planes_copy": ({"hash": "tailnum:str"}, []),
    "events": ({"hash": "id:int"}, []),
    "views": ({"counters": "id:str"}, []),
    "products": ({"hash": "sku:str"}, [{"sku": "mug", "stock": 1}]),
    "scratch": ({"hash": "id:int"}, [{"id": 1}]),
    "users": ({"hash": "id:str"}, [{"id": "ada"}]),
    "posts": (
        {"hash": "user:str", "sort": "at:timestamp:desc"},
        [{"user": user, "at": NOW, "id": n} for n, user in enumerate(["ada", "celebrity"])],
    ),
    "readings": ({"range": "at:timestamp,sensor:str"}, [{"at": NOW, "sensor": "a"}]),
}
FILES = {
    "events.jsonl": '{"id": 1}\n{"id": 1}\n{"id": "bad"}\n',
    "saved.jsonl": '{"id": "77c1", "user": "alan"}\n',
    "posts.csv": "id,user,at\n"
    + "".join(f"{n},u{n % 40},{NOW + timedelta(minutes=n):%FT%TZ}\n" for n in range(400)),
}


def script(page):
    """The commands to run. One with options in brackets is run without them."""
    found = [line for block in blocks(page, "sh") for line in lines(block)]
    found = [re.sub(r" \[--[^\[\]]*\]", "", line) for line in found]
    return [
        line
        for line in found
        if not is_synopsis(line) and not any(re.search(pattern, line) for pattern in NOT_RUN)
    ]


@pytest.fixture(scope="module")
def plain():
    with temporary_cluster(nodes=3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def secured():
    with temporary_cluster(nodes=1, secure=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(page, request, tmp_path, monkeypatch):
    """What the page takes for granted: a cluster, and a folder of files."""
    cluster = request.getfixturevalue("secured" if page == "docs/security.md" else "plain")
    for variable in [name for name in os.environ if name.startswith("SHARDKV_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("SHARDKV_CLUSTER", cluster.address)
    monkeypatch.setenv("SHARDKV_DIR", str(tmp_path / "unused"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    if any("s3://" in line for line in script(page)):
        request.getfixturevalue("s3")
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    planes = gzip.decompress((DATA / "planes.csv.gz").read_bytes()).splitlines(keepends=True)
    (tmp_path / "planes.csv.gz").write_bytes(gzip.compress(b"".join(planes[:50])))
    if cluster.state.secure:
        for name in ("ca.pem", "admin.token"):
            shutil.copy(cluster.secrets / name, name)
    return cluster


def run(code):
    """Plain commands run in this process, which is much quicker. Bash gets the others."""
    for line in [code] if re.search(r"(?m)^export ", code) else code.splitlines():
        if re.search(r" [|>] |\n", line):
            bash(line)
        else:
            Shell().run(line.removeprefix("shardkv "))


def bash(code):
    command = ["bash", "-euxo", "pipefail", "-c", code]
    ran = subprocess.run(command, input="", capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def drop_tables(db):
    for table in db.tables():
        db.drop_table(table.name)


def given_tables(db, code):
    """Start afresh, with the tables that the code uses and does not make."""
    drop_tables(db)
    code = re.sub(r"#.*", "", code)
    tables = {}
    for name, (key, rows) in TABLES.items():
        made = re.search(rf'(create_table\("|table create ){name}\b', code)
        if re.search(rf"\b{name}\b", code) and not made:
            tables[name] = db.create_table(name, **key)
            tables[name].put_many(rows)
    assert db.verify().ok  # So every copy has the rows, for the examples' stale reads.
    return tables


@pytest.mark.parametrize("page", [p for p in PAGES if script(p) and p not in PAGES_NOT_RUN])
def test_shell(page, cluster, db):
    code = "\n".join(script(page))
    assert not re.search(r":7400|--cluster|SHARDKV_CLUSTER", code), "it would leave its cluster"
    given_tables(db, code)
    plan = max((plan.id for plan in db.plans()), default=0)
    code = re.sub(r"(?<=approve )\d+", lambda number: str(plan + int(number[0])), code)
    code = re.sub(r"\| psql .*", "| cat", code)
    code = re.sub(r"(delete-range (?!.*--yes).*)", r"\1 --yes", code)  # The answer to its question.
    # A whole backup is restored after a loss.
    before, *after_loss = re.split(r"(?m)^(?=shardkv restore \S+$)", code)
    run(before)
    for part in after_loss:
        drop_tables(db)
        run(part)


@pytest.mark.parametrize(
    ("page", "code"),
    [
        pytest.param(page, code, id=f"{page}-{number}")
        for page in PAGES
        if page not in PAGES_NOT_RUN
        for number, code in enumerate(blocks(page, "python"), 1)
    ],
)
def test_python(page, code, cluster, db):
    code = re.sub(r'"[\w.]+:7400"', repr(cluster.address), code)
    code = re.sub(r"http://[\w.]+:8000", cluster.dynamodb, code)
    names = given_tables(db, code) | {
        "asyncio": asyncio,
        "shardkv": shardkv,
        "F": shardkv.F,
        "now": NOW,
        "datetime": datetime,
        "UTC": UTC,
        "db": db,
        "key": ("ada", NOW),
        "keys": [("ada", NOW)],
        "earlier": NOW,
        "later": NOW + timedelta(hours=1),
        "token": cluster.state.secure and (cluster.secrets / "admin.token").read_text(),
    }
    running = eval(compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(running):
        asyncio.run(running)
    if code.startswith("db = "):  # A client connects only when it is used.
        with names["db"] as connected:
            assert connected.status().healthy


def test_the_stub_for_a_secured_cluster(secured):
    (code,) = [code for code in blocks("docs/grpc.md", "python") if "def secure_stub" in code]
    exec(code, names := {})
    token = (secured.secrets / "admin.token").read_text().strip()
    stub = names["secure_stub"](secured.address, secured.secrets / "ca.pem", token)
    with secured.connect() as db:
        db.create_table("greetings", hash="id:int").put({"id": 1, "text": "hi"})
        found = stub.Get(kv_pb2.GetRequest(table="greetings", key=[{"integer": 1}]), timeout=60)
        db.drop_table("greetings")
    assert found.row.fields["text"].text == "hi"
