"""instep doctor [SUITE]"""

import argparse
import platform
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from instep import __version__
from instep.cli.check import add_container_options, container_of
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
    add_container_options(parser)


def run(options: argparse.Namespace) -> int:
    from instep.launch import hindrances, preflight
    from instep.launch.engines.choice import engine_for
    from instep.launch.engines.local import default_ranks
    from instep.launch.engines.survey import Software
    from instep.launch.software import check_startable
    from instep.launch.training import Runner
    from instep.render.words import printable
    from instep.suite.load import load_suite
    from instep.suite.models import MAX_RANKS

    if options.ranks is not None and not 1 <= options.ranks <= MAX_RANKS:
        raise InputError(f"--ranks must be between 1 and {MAX_RANKS}.")
    suite = load_suite(options.suite) if options.suite else None
    sides = [side for case in suite.cases for side in case.sides] if suite else [Setup(cwd=Path.cwd(), ranks=0)]
    trials: dict[Software, Setup] = {}  # the largest set-up of each interpreter and framework
    for side in sorted(sides, key=lambda side: side.ranks):
        container = container_of(options, options.container) or side.container
        side = replace(side, python=options.python or side.python, container=container)
        check_startable(side := replace(side, framework=options.framework))
        trials[Software.of(side)] = replace(side, ranks=options.ranks or side.ranks or default_ranks(side))

    print(printable(f"instep {__version__} under Python {platform.python_version()}, keeping runs in {store.home()}"))
    engine = engine_for(suite and suite.settings.engine, progress=lambda line: print(line, file=sys.stderr))
    cpu = options.cpu or bool(suite and suite.settings.engine.cpu)
    folder, verdict = create_run(".doctor"), Verdict.PASS
    found: list[str] = []
    try:
        ranks, required = max(side.ranks for side in trials.values()), bool(suite and suite.settings.require_gpus)
        with engine.provision(ranks, list(trials.values()), cpu=cpu, require_gpus=required) as allocation:
            for software, side in trials.items():
                runner = Runner(allocation, folder.case("doctor"))
                lines = preflight.judge_training(training := preflight.train(runner, side))
                title = (side.python or software.python) + (f" in {side.container.image}" if side.container else "")
                print("", printable(title), *(f"  {printable(line)}" for line in lines), sep="\n")
                verdict = Verdict.INCONCLUSIVE if preflight.NO_FRAMEWORK in lines else verdict
                found += [*runner.remarks, *hindrances.of_the_ranks(training)]
    except MachineError as error:
        print("", *map(printable, sides[0].concealer.text(f"ERROR  {error}").splitlines()), sep="\n")
        return Verdict.ERROR.exit_code  # the folder stays, for its logs
    shutil.rmtree(folder.root, ignore_errors=True)
    if found := [*found, *hindrances.of_this_machine(trains_here=not suite or suite.settings.engine.kind == "local")]:
        print("\nIn the way", *(f"  {printable(line)}" for line in dict.fromkeys(found)), sep="\n")
    advice = "Ready." if verdict is Verdict.PASS else "Install instep[torch] or instep[keras], or name --python."
    print(f"\n{verdict.upper()}  {advice}")
    return verdict.exit_code
