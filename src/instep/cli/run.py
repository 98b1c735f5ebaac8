"""instep run SUITE"""

import argparse
import os
import sys
from pathlib import Path

from instep.errors import InputError
from instep.records.folders import write_whole
from instep.records.store import write_result


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE", help="a suite file, or the name of a ready suite such as `demo`")
    parser.add_argument("--case", action="append", default=[], metavar="NAME", help="run this case only; repeatable")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result there")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML there")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the HTML report there")
    parser.add_argument("--list", action="store_true", help="check the suite and list its cases, without training")


def run(options: argparse.Namespace) -> int:
    from instep.cases.run import ready_suite
    from instep.render.junit import as_junit
    from instep.render.terminal import show
    from instep.render.words import printable

    suite = ready_suite(options.suite, options.case)
    if options.list:
        for case in suite.cases:
            sides = " against ".join(
                f"{' '.join([side.title, *side.concealer.words(side.args)])} on {side.ranks}" for side in case.sides
            )
            print(printable(f"{case.name}: {sides}; {', '.join(case.checks.names)}"))
        return 0
    inputs = [suite.path, *(side.script for case in suite.cases for side in case.sides if side.script)]
    for path in filter(None, (options.json, options.junit, options.html)):
        _check_writable(path, inputs)

    from instep.server.local_run import run_here

    result = run_here(str(suite.path), options.case)
    show(result)
    try:
        if options.json:
            write_result(options.json, result)
        if options.junit:
            write_whole(options.junit, as_junit(result))
        if options.html and "report" in result.about:
            write_whole(options.html, Path(result.about["report"]).read_bytes())
    except OSError as error:
        print(f"instep: a report could not be written, which changes no verdict: {error}", file=sys.stderr)
    return result.verdict.exit_code


def _check_writable(path: Path, inputs: list[Path]) -> None:
    """Before the trainings, so that hours of them don't end in a typing mistake."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"{path} is not a plain file. Give the name of a file to write.")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Can't write {path}: {folder} is not a writable folder.")
    if path.exists() and any(path.samefile(each) for each in inputs):
        raise InputError(f"{path} is the suite or one of its scripts. Give another name for the report.")
