"""instep run SUITE"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE", help="a suite file, or the name of a ready suite such as `demo`")
    parser.add_argument("--case", action="append", default=[], metavar="NAME", help="run this case only; repeatable")
    parser.add_argument(
        "--check", action="append", default=[], metavar="KIND", help="run this kind only, such as `steps`; repeatable"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result there")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML there")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the HTML report there")
    parser.add_argument("--list", action="store_true", help="check the suite and list its cases, without training")


def run(options: argparse.Namespace) -> int:
    from instep.cases.run import ready_suite
    from instep.cli.github_shield import runners_files_withheld
    from instep.cli.results import deliver
    from instep.render.junit import as_junit
    from instep.render.words import printable
    from instep.runs.destinations import Destinations
    from instep.runs.output_kinds import JUNIT, REPORT, RESULT
    from instep.runs.owners import checkout_top

    suite = ready_suite(options.suite, options.case, options.check)
    if options.list:
        for case in suite.cases:
            sides = " against ".join(
                f"{' '.join([side.title, *side.concealer.words(side.args)])} on {side.ranks}" for side in case.sides
            )
            print(printable(f"{case.name}: {sides}; {', '.join(case.checks.names)}"))
        return 0
    scripts = [side.script for case in suite.cases for side in case.sides]
    destinations = Destinations(
        {"--json": (options.json, RESULT), "--junit": (options.junit, JUNIT), "--html": (options.html, REPORT)},
        inputs=[suite.path, *scripts, *(case.full.baseline_path for case in suite.cases)],
    )

    from instep.server.local_run import run_here

    # By their own names, as those typed may hold secrets. One that --check leaves out altogether is still told of.
    cases = dict.fromkeys([*(case.name for case in suite.cases), *suite.left_out] if options.case else [])
    with runners_files_withheld():
        result = run_here(str(suite.path), list(cases), options.check)
    reports = {"--junit": as_junit(result, checkout_top(Path.cwd()))}
    if options.html and "report" in result.about:
        reports["--html"] = Path(result.about["report"]).read_bytes()
    return deliver(result, destinations, reports, to_github=True)
