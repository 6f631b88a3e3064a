"""The `shardkv` command: finds the subcommand, and turns failures into a line and an exit code."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import click

from shardkv_cli.terminal import note
from shardkv_proto import __version__
from shardkv_proto.errors import Error, OutcomeUnknown

# Each heading of the help lists commands as `module:attribute`. Only the one that runs is imported.
SECTIONS = {
    "A cluster on this machine": {
        "demo": "demo:demo",
        "up": "local:up",
        "down": "local:down",
        "local": "local:local",
    },
    "Tables and rows": {
        "table": "tables:table",
        "put": "rows:put",
        "get": "rows:get",
        "update": "rows:update",
        "delete": "rows:delete",
        "transact": "transact:transact",
        "delete-range": "delete_range:delete_range",
        "scan": "scan:scan",
        "changes": "feed:changes",
        "import": "transfer:import_",
        "export": "transfer:export",
    },
    "Indexes": {
        "index": "indexes:index",
        "query": "indexes:query",
    },
    "Placement and health": {
        "status": "health:status",
        "verify": "health:verify",
        "slow": "slow:slow",
        "partitions": "placement:partitions",
        "locate": "placement:locate",
        "partition": "partition:partition",
        "rebalance": "rebalance:rebalance",
    },
    "Hot spots and design": {
        "hot": "hot:hot",
        "advise": "advise:advise",
        "salt": "salt:salt",
    },
    "Operations": {
        "backup": "backups:backup",
        "restore": "backups:restore",
        "compact": "compact:compact",
        "recover": "recover:recover",
        "clock": "clock:clock",
        "router": "daemons:router",
        "node": "daemons:node",
        "security": "security:security",
        "token": "security:token",
        "audit": "audit:audit",
        "chaos": "chaos:chaos",
        "bench": "bench:bench",
    },
}
COMMANDS = {name: place for section in SECTIONS.values() for name, place in section.items()}
_SHARED_OPTIONS = ("--cluster", "--json", "--timeout", "--route")


class Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:  # A shell is completing the line.
                return None
            from difflib import get_close_matches

            nearest = get_close_matches(cmd_name, COMMANDS, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            ctx.fail(f"No such command {cmd_name!r}.{hint}")
        return _load(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{name:12}", _load(name).get_short_help_str(64)) for name in names]
                )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """The subcommands' shared options may also come before the subcommand."""
        count = 0
        while count < len(args) and args[count].partition("=")[0] in _SHARED_OPTIONS:
            count += 1 if args[count] == "--json" or "=" in args[count] else 2
        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, [*args[count:end], *args[:count], *args[end:]])

    def invoke(self, ctx: click.Context) -> None:
        """Catches what click would otherwise report as a plain failure."""
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # The reader has all it wants, as with `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(0)
        except KeyboardInterrupt:
            _fail("interrupted", 128 + signal.SIGINT)

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> NoReturn:
        options |= {"prog_name": "shardkv", "standalone_mode": False}
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        try:
            sys.exit(super().main(args, *rest, **options) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except click.UsageError as error:
            command = error.ctx.command_path if error.ctx else "shardkv"
            _fail(f"{' '.join(error.format_message().split())} (see `{command} --help`)", 2)
        except click.ClickException as error:
            _fail(error.format_message(), error.exit_code)
        except click.Abort:
            _fail("cancelled", 1)
        except OutcomeUnknown as error:
            again = f"; to apply it once, repeat it with --request-id {error.request_id}"
            _fail(f"{error}{again if error.request_id else ''}", error.exit_code)
        except Error as error:
            _fail(str(error), error.exit_code)
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
        except Exception as error:
            if os.environ.get("SHARDKV_TRACEBACK"):
                raise
            _fail(f"a fault in shardkv: {error!r} (SHARDKV_TRACEBACK=1 shows where)", 1)


def _load(name: str) -> click.Command:
    module, attribute = COMMANDS[name].split(":")
    command: click.Command = getattr(import_module(f"shardkv_cli.commands.{module}"), attribute)
    return command


def _fail(message: str, exit_code: int) -> NoReturn:
    note(f"error: {message}")
    sys.exit(exit_code)


@click.group(cls=Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="shardkv %(version)s")
def main() -> None:
    """A sharded, replicated key-value store.

    \b
    Examples:
      shardkv up
      shardkv table create kv --hash key:str
      shardkv put kv greeting hello
      shardkv get kv greeting
    """
