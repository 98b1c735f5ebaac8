"""The `instep` command. A subcommand's module is imported only when it runs, so that `--help` answers at once."""

import argparse
import importlib
import sys
from contextlib import nullcontext
from typing import NoReturn

from instep import __version__
from instep.cli.github_shield import inert_output
from instep.errors import InputError, MachineError
from instep.records.secrets import Concealer
from instep.records.store import home

# Each names a module of this package that has `configure(parser)` and `run(options) -> exit code`.
COMMANDS = {
    "demo": "Watch the step check catch a planted fault.",
    "check": "Compare a script on several ranks with itself on one, step by step.",
    "watch": "Run your real job, and report ranks that drift apart as it goes.",
    "bisect": "Find the commit that changed a training's maths.",
    "run": "Run a suite of cases as the Prefect flow `validate`.",
    "compare": "Judge one training history against another.",
    "show": "Print a training history of any format.",
    "baseline": "Accept a run as the baseline, or export it.",
    "trend": "Show each metric over a suite's past runs, and where its level changed.",
    "init": "Write a suite for a script.",
    "up": "Start a Prefect server and worker that run a suite every night.",
    "doctor": "Show devices and versions, and prove that ranks can reach each other.",
}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    with nullcontext() if arguments[:1] == ["show"] else inert_output():  # what `show` prints is data
        return _run(arguments)


def _run(arguments: list[str]) -> int:
    concealer = Concealer.of(arguments)

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            super().error(concealer.text(message))

    parser = Parser(prog="instep", description="Validates distributed training.")
    parser.add_argument("--version", action="version", version=f"instep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"instep.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        with concealer.errors():
            home()  # refuses an INSTEP_HOME that leads nowhere
            return int(options.run(options))
    except InputError as error:
        return _refuse(str(error), 2)
    except (MachineError, OSError) as error:
        return _refuse(str(error), 4)
    except KeyboardInterrupt:
        return _refuse("Interrupted.", 130)


def _refuse(message: str, exit_code: int) -> int:
    print(f"instep: {message}", file=sys.stderr)
    return exit_code
