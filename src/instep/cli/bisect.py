"""`instep bisect`: the commit that changed a training's maths."""

import argparse
import os
import shutil
import signal
import sys
import time
from dataclasses import replace

from instep.cli import check
from instep.cli.check_reports import reports_of
from instep.cli.github_shield import runners_files_withheld
from instep.cli.results import deliver
from instep.errors import InputError
from instep.launch.software import check_startable
from instep.records.results import Result
from instep.records.setups import Setup
from instep.render.words import printable
from instep.runs.destinations import Destinations
from instep.runs.output_kinds import JUNIT, REPORT, RESULT
from instep.runs.pruning import run_of_command
from instep.runs.repository import Repository
from instep.runs.store import write_result


def configure(parser: argparse.ArgumentParser) -> None:
    forms = ("SCRIPT [ARGS...]", "-m MODULE [ARGS...]", "-- COMMAND...", "--suite SUITE [--case NAME]")
    parser.usage = "\n       ".join(f"instep bisect --good COMMIT [--bad COMMIT] [options] {form}" for form in forms)
    add = parser.add_argument
    add("--good", required=True, metavar="COMMIT", help="one whose maths is right")
    add("--bad", metavar="COMMIT", help="a later one (default: HEAD, and then the uncommitted changes)")
    add("--suite", metavar="SUITE", help="train a case of this suite, as it is written now, in place of a script")
    add("--case", metavar="NAME", help="that case, if the suite has several")
    check.add_options(parser)


def run(options: argparse.Namespace) -> int:
    from instep.bisection.search import Found, bisect, span_of  # not above, as NumPy would slow --help
    from instep.bisection.trials import Trial, Trials
    from instep.bisection.work_tree import work_tree
    from instep.render import bisection as words
    from instep.stepcheck.rules.registry import check_allowed

    check_allowed(options.allow)
    setup = _of_a_case(options) if options.suite else _of_the_options(options)
    if not options.bad:  # otherwise today's checkout need not have the script
        check_startable(setup)
    destinations = Destinations(
        {"--json": (options.json, RESULT), "--junit": (options.junit, JUNIT), "--html": (options.html, REPORT)},
        inputs=[setup.script],
    )
    repository = _repository(setup)
    span = span_of(repository, options.good, options.bad)

    def tell(trial: Trial) -> None:
        print(printable(setup.concealer.text(words.progress(trial))), file=sys.stderr, flush=True)

    for ending_signal in (signal.SIGTERM, signal.SIGHUP):  # these too must not leave the work tree behind
        if signal.getsignal(ending_signal) == signal.SIG_DFL:
            signal.signal(ending_signal, signal.default_int_handler)
    start = time.monotonic()
    with run_of_command("bisect") as folder:
        try:
            with setup.concealer.errors(), runners_files_withheld(), work_tree(repository, setup) as tree:
                limits = {name: getattr(options, name) for name in ("cpu", "share_gpu", "steps", "strict", "allow")}
                trials = Trials(tree=tree, setup=setup, folder=folder, tell=tell, **limits)
                ending = bisect(repository, span, trials)
                if isinstance(ending, Found) and ending.change:
                    tree.check_out(ending.change.commit.id or None)
                found = words.check_of(ending, span, trials)
        except KeyboardInterrupt:
            shutil.rmtree(folder.root, ignore_errors=True)
            raise
    found.case = setup.script.stem if setup.script else setup.title
    found.seconds, found.script = time.monotonic() - start, setup.main_file
    about = {"bisect": setup.concealer.record(words.about(ending, span, trials))}
    result = Result(
        checks=[setup.concealer.record(found)], about={"run": folder.id, "folder": str(folder.root), **about}
    )
    write_result(folder.result, result)
    return deliver(result, destinations, reports_of(result, destinations, setup, None))


def _of_the_options(options: argparse.Namespace) -> Setup:
    if options.case:
        raise InputError("--case names a case of a suite. Give --suite too.")
    if not (options.module or options.words):
        raise InputError("Name what to train: `instep bisect --good COMMIT train.py`, `-m MODULE`, or `-- COMMAND`.")
    return check.candidate_of(options)


def _of_a_case(options: argparse.Namespace) -> Setup:
    """Also adds the case's own settings to the options."""
    from instep.suite.load import load_suite
    from instep.suite.models import StepOptions

    if options.module or options.words:
        raise InputError("Give either --suite or a script, not both.")
    suite = load_suite(options.suite).only([options.case] if options.case else [])
    if len(suite.cases) > 1:
        raise InputError(
            f"That leaves {len(suite.cases)} cases. Name one with --case, as `instep run --list` shows it."
        )
    (case,) = suite.cases
    if missing := [name for name in (*case.secrets, *case.candidate.wanted_secrets) if name not in os.environ]:
        raise InputError(
            f"The case {case.name} needs the secret {missing[0]}. Export it: bisect reads no Secret block."
        )
    options.share_gpu = options.share_gpu or getattr(suite.settings.engine, "share_gpu", False)
    steps, own = case.checks.steps or StepOptions(), case.candidate
    options.steps, options.strict = options.steps or steps.steps, options.strict or steps.strict
    options.cpu, options.allow = options.cpu or suite.settings.engine.cpu, [*options.allow, *case.allow]
    return replace(
        own,
        args=(*own.args, *steps.args),
        secrets={name: os.environ[name] for name in case.secrets},
        ranks=options.ranks or own.ranks,
        force_ranks=own.force_ranks or options.ranks is not None,
        python=(options.python and _from_here(options.python)) or own.python,
        container=check.container_of(options, options.container) or own.container,
        seed=options.seed or own.seed,
        timeout=own.timeout or options.timeout,
        guard=options.guard or own.guard,
    )


def _from_here(program: str) -> str:
    return os.path.abspath(program) if os.sep in program else program


def _repository(setup: Setup) -> Repository:
    """The working folder's, unless the script lies outside it and in another."""
    if not shutil.which("git"):
        raise InputError("instep bisect needs git, which is not on PATH.")
    here, folder = Repository.around(setup.cwd), setup.script.parent.resolve() if setup.script else setup.cwd
    if found := here if here and here.place_of(folder) else Repository.around(folder) or here:
        return found
    raise InputError(f"{folder} is in no git repository, so there are no commits to search. Run this in a checkout.")
