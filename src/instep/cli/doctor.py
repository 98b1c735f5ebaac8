"""instep doctor [SUITE]"""

import argparse
import platform
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from instep import __version__
from instep.errors import InputError, MachineError
from instep.records import store
from instep.records.results import Verdict
from instep.records.setups import Setup
from instep.runs.store import create_run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", metavar="SUITE", help="try its engine, ranks and interpreters")
    parser.add_argument("--ranks", type=int, metavar="N", help="default: the suite's; or one per GPU, and at least 2")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    parser.add_argument("--python", metavar="PATH", help="the interpreter that trains; default: the suite's, or this")
    parser.add_argument("--framework", choices=["torch", "tensorflow"], help="default: the script's, or torch")


def run(options: argparse.Namespace) -> int:
    from instep.launch import preflight
    from instep.launch.engines.choice import engine_for
    from instep.launch.engines.local import default_ranks
    from instep.launch.environment import interpreter
    from instep.launch.training import Runner, check_startable
    from instep.render.words import printable
    from instep.suite.load import load_suite
    from instep.suite.models import MAX_RANKS

    if options.ranks is not None and not 1 <= options.ranks <= MAX_RANKS:
        raise InputError(f"--ranks must be between 1 and {MAX_RANKS}.")
    suite = load_suite(options.suite) if options.suite else None
    sides = (
        [side for case in suite.cases for side in case.sides]
        if suite
        else [Setup(cwd=Path.cwd(), ranks=default_ranks())]
    )
    trials: dict[tuple[str | None, str], Setup] = {}  # the largest set-up of each interpreter and framework
    for side in sorted(sides, key=lambda side: side.ranks):
        side = replace(side, ranks=options.ranks or side.ranks, python=options.python or side.python)
        check_startable(side)
        trials[side.python, options.framework or preflight.framework_of(side)] = side

    print(printable(f"instep {__version__} under Python {platform.python_version()}, keeping runs in {store.home()}"))
    engine = engine_for(suite and suite.settings.engine, progress=lambda line: print(line, file=sys.stderr))
    cpu = options.cpu or bool(suite and suite.settings.engine.cpu)
    folder, verdict = create_run(".doctor"), Verdict.PASS
    try:
        ranks = max(side.ranks for side in trials.values())
        with engine.provision(ranks, cpu=cpu, require_gpus=bool(suite and suite.settings.require_gpus)) as allocation:
            for (python, framework), side in trials.items():
                lines = preflight.prove(Runner(allocation, folder.case("doctor")), side, framework)
                print("", printable(python or interpreter(side)), *(f"  {printable(line)}" for line in lines), sep="\n")
                verdict = Verdict.INCONCLUSIVE if preflight.NO_FRAMEWORK in lines else verdict
    except MachineError as error:
        print("", *map(printable, sides[0].concealer.text(f"ERROR  {error}").splitlines()), sep="\n")
        return Verdict.ERROR.exit_code  # the folder stays, for its logs
    shutil.rmtree(folder.root, ignore_errors=True)
    advice = "Ready." if verdict is Verdict.PASS else "Install instep[torch] or instep[keras], or name --python."
    print(f"\n{verdict.upper()}  {advice}")
    return verdict.exit_code
