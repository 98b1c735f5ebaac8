"""`instep check`: the step check on one script, with no suite and no Prefect."""

import argparse
import os
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path

from instep.cli.check_reports import reports_of
from instep.cli.github_shield import runners_files_withheld
from instep.cli.results import deliver
from instep.errors import InputError
from instep.launch.engines.local import LocalEngine, default_ranks
from instep.launch.software import check_startable
from instep.records.containers import RUNTIMES, Container, image_at
from instep.records.guarding import GUARD_CHOICES, chosen_guard
from instep.records.paths import user_path
from instep.records.results import Result
from instep.records.setups import Setup
from instep.runs.destinations import Destinations
from instep.runs.output_kinds import JUNIT, REPORT, RESULT
from instep.runs.pruning import run_of_command
from instep.runs.store import write_result


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "instep check [options] SCRIPT [ARGS...]\n       instep check [options] -m MODULE [ARGS...]"
    parser.usage += "\n       instep check [options] -- COMMAND..."
    add_options(parser)
    add = parser.add_argument_group("the reference (by default, the same script on one process)").add_argument
    add("--reference-ranks", type=positive, default=1, metavar="N")
    add("--reference-script", type=Path, metavar="SCRIPT")
    add("--reference-args", metavar="'ARGS'", help="in place of the script's arguments: --reference-args='--lr 0.1'")
    add("--reference-python", metavar="PATH")
    add("--reference-container", metavar="IMAGE")
    add("--reference-env", action="append", default=[], metavar="NAME=VALUE", help="may be repeated")


def add_options(parser: argparse.ArgumentParser) -> None:
    """Those that `instep bisect` has too."""
    add = parser.add_argument
    add("--ranks", type=positive, metavar="N", help="default: the number of GPUs, or 2 where there are fewer")
    add("--steps", type=positive, metavar="N", help="optimizer steps to compare (default: 40)")
    devices = parser.add_mutually_exclusive_group().add_argument
    devices("--cpu", action="store_true", help="run on CPU processes even where there are GPUs")
    devices("--share-gpu", action="store_true", help="with fewer GPUs than ranks, run all ranks on one")
    add("--strict", action="store_true", help="treat notes as faults")
    add("--allow", action="append", default=[], metavar="CAUSE", help="treat this cause as a note; may be repeated")
    add("--json", type=Path, metavar="FILE", help="also write the result there")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML there")
    add("--html", type=Path, metavar="FILE", help="also write the HTML report there")
    add("--guard", choices=GUARD_CHOICES, help="what keeps the training from your files (default: auto)")
    add("--python", metavar="PATH", help="the interpreter that runs the script")
    add("--seed", type=int, default=0, metavar="N", help="for a script that sets none (default: 0)")
    add("--timeout", type=positive, default=1800, metavar="SECONDS", help="for each training (default: 1800)")
    add_container_options(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def add_container_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a container").add_argument
    add("--container", metavar="IMAGE", help="run the ranks in this image, which needs no instep")
    add("--container-runtime", choices=RUNTIMES, help="default: the first installed that takes such an image")
    add("--container-mount", action="append", default=[], metavar="FOLDER", help="a further one; may be repeated")
    add("--container-options", default="", metavar="'OPTIONS'", help="the runtime's own: --container-options='-e X=1'")


def container_of(options: argparse.Namespace, image: str | None) -> Container | None:
    if image is None:
        return None
    mounts = tuple(os.path.abspath(user_path(folder)) for folder in options.container_mount)
    own = _words(options.container_options, "--container-options")
    return Container(image_at(image, Path.cwd()), options.container_runtime, mounts, own)


def _words(line: str, option: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(line))
    except ValueError as error:
        raise InputError(f"{option} can't be split into words: {error}.") from None


def run(options: argparse.Namespace) -> int:
    from instep.stepcheck.rules.registry import check_allowed  # not above, as NumPy would slow --help

    check_allowed(options.allow)
    candidate = candidate_of(options)
    reference = _reference(candidate, options)
    for setup in (candidate, reference):
        check_startable(setup)
    destinations = Destinations(
        {"--json": (options.json, RESULT), "--junit": (options.junit, JUNIT), "--html": (options.html, REPORT)},
        inputs=[candidate.script, reference.script],
    )
    from instep.launch.training import Runner
    from instep.render.steps.result import as_result
    from instep.stepcheck.driver import check_steps

    ranks, engine = max(candidate.ranks, reference.ranks), LocalEngine(share_gpu=options.share_gpu)
    with (
        run_of_command("check") as folder,
        candidate.concealer.errors(),
        runners_files_withheld(),
        engine.provision(ranks, [candidate, reference], cpu=options.cpu) as allocation,
    ):
        start = time.monotonic()
        runner = Runner(allocation, folder.case("check"), progress=_show_progress)
        found = check_steps(
            runner, candidate, reference, steps=options.steps, strict=options.strict, allow=options.allow
        )
    _show_progress("")
    check = as_result(found, runner.ran_on)
    check.details += runner.remarks
    check.case = candidate.script.stem if candidate.script else candidate.title
    check.seconds, check.script = time.monotonic() - start, candidate.main_file
    devices = runner.ran_on
    about = {"run": folder.id, "folder": str(folder.root), "device": devices.kind, "backend": devices.backend}
    result = Result(checks=[check], about=about)
    write_result(folder.result, result)
    return deliver(result, destinations, reports_of(result, destinations, candidate, reference), to_github=True)


def candidate_of(options: argparse.Namespace) -> Setup:
    is_described = options.container_runtime or options.container_mount or options.container_options
    if is_described and options.container is None and not getattr(options, "reference_container", None):
        raise InputError("The options for a container need its image: give --container IMAGE.")
    setup = _with_its_program(options)
    return replace(setup, ranks=options.ranks or default_ranks(setup))


def _with_its_program(options: argparse.Namespace) -> Setup:
    setup = Setup(
        cwd=Path.cwd(),
        ranks=0,
        force_ranks=options.ranks is not None,
        python=options.python,
        container=container_of(options, options.container),
        seed=options.seed,
        timeout=options.timeout,
        guard=options.guard or chosen_guard(),
    )
    if options.module:
        return replace(setup, module=options.module[0], args=(*options.module[1:], *options.words))
    match options.words:
        case ["--", script, *args] if script.endswith(".py") and not os.access(script, os.X_OK):
            return replace(setup, script=Path(script).absolute(), args=tuple(args))
        case ["--", *command] if command:
            return replace(setup, command=tuple(command))
        case [script, *args] if script != "--":
            return replace(setup, script=Path(script).absolute(), args=tuple(args))
    raise InputError("Name what to check: `instep check train.py`, `-m MODULE`, or `-- COMMAND`.")


def _reference(candidate: Setup, options: argparse.Namespace) -> Setup:
    if wrong := [entry for entry in options.reference_env if "=" not in entry[1:]]:
        raise InputError(f"--reference-env takes NAME=VALUE, not {wrong[0]!r}.")
    env = dict(entry.split("=", 1) for entry in options.reference_env)
    python = options.reference_python or options.python
    setup = replace(candidate, ranks=options.reference_ranks, force_ranks=True, python=python, env=env)
    setup = replace(setup, container=container_of(options, options.reference_container) or candidate.container)
    if options.reference_script:
        setup = replace(setup, script=options.reference_script.absolute(), module=None, command=())
    if options.reference_args is not None:
        setup = replace(setup, args=_words(options.reference_args, "--reference-args"), match_batch=False)
    if candidate.ranks == 1 and replace(setup, force_ranks=candidate.force_ranks) == candidate:
        raise InputError("With --ranks 1 both sides would be the same. Name another reference, or use more ranks.")
    return setup


def _show_progress(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
