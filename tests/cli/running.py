"""Running the command, in this process or as one of its own."""

import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress

from click.testing import CliRunner

from shardkv_cli.main import main

PROGRAM = [sys.executable, "-m", "shardkv_cli"]


class Shell:
    """Commands are shell words, where the word T stands for `table`."""

    def __init__(self, table=None, **environment):
        self.table = table
        self.environment = environment

    def words(self, command):
        return [self.table if word == "T" else word for word in shlex.split(command)]

    def run(self, command, *, exits=0, input=None):
        result = CliRunner().invoke(main, self.words(command), input=input, env=self.environment)
        assert result.exit_code == exits, result.output
        return result

    def json(self, command, **options):
        return json.loads(self.run(f"{command} --json", **options).stdout)

    def rows(self, command):
        return [json.loads(line) for line in self.run(command).stdout.split("\n")[:-1]]

    def error(self, command, exits=2, **options):
        """The one line that a failure prints."""
        result = self.run(command, exits=exits, **options)
        assert result.stdout == ""
        (line,) = result.stderr.splitlines()
        assert line.startswith("error: ")
        assert "a fault in shardkv" not in line
        return line

    def spawn(self, command, environment=None, **options):
        env = os.environ | self.environment | (environment or {})
        return subprocess.Popen([*PROGRAM, *self.words(command)], env=env, **options)

    def on_terminal(self, command, typed=b""):
        ours, theirs = pty.openpty()
        settings = {"NO_COLOR": "1", "COLUMNS": "80"}
        with self.spawn(command, settings, stdin=theirs, stdout=theirs, stderr=theirs):
            os.close(theirs)
            os.write(ours, typed)
            screen = b""
            with suppress(OSError):  # How Linux says that the other end has closed.
                while chunk := os.read(ours, 4096):
                    screen += chunk
        os.close(ours)
        return screen.decode().replace("\r\n", "\n")
