import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = """
import pytest

@pytest.mark.parametrize("n", [1, 2])
def test_skipped(n):
    pytest.skip("it needs a tape drive")

@pytest.mark.soak
def test_long(): ...

def test_run(): ...
"""


def test_a_run_with_workers_ends_with_what_it_did_not_run(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    options = ["-c", ROOT / "pyproject.toml", "--rootdir=.", "-p", "tests.omissions", "-n", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "test_some.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines()[-3:-1] == [
        "1 left out: a long run, for `make soak`",
        "2 skipped: it needs a tape drive (test_some.py)",
    ], done.stdout
