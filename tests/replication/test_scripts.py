"""Plays the stories in `scripts/`, and compares what happens with what they record.

A script is blocks of commands, each followed by `---`, its events and a blank line. The commands
are the public methods of `Stage`. After `pytest tests/replication --regenerate`, read the diff.
"""

from pathlib import Path

import pytest

from tests.replication.stage import Stage

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.txt"))


def play(script):
    stage, blocks = Stage(), []
    for block in script.strip().split("\n\n"):
        commands = block.partition("\n---")[0]
        lines = [line for line in commands.splitlines() if not line.startswith("#")]
        events = [event for line in lines for event in stage.run(*line.split())]
        blocks.append("\n".join([commands, "---", *(events or ["nothing happens"])]))
    return "\n\n".join(blocks) + "\n"


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_script(path, request):
    played = play(path.read_text())
    if request.config.getoption("regenerate", False):
        path.write_text(played)
    assert played == path.read_text()
