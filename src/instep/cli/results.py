"""How a command that reached a verdict hands it over."""

import sys
from collections.abc import Mapping

from instep.cli.github_shield import inert_document, under_actions
from instep.errors import InputError
from instep.records.results import Result, Verdict, worst
from instep.render import terminal
from instep.runs.destinations import Destinations
from instep.runs.store import result_text


def deliver(
    result: Result, destinations: Destinations, reports: Mapping[str, bytes] | None = None, *, to_github: bool = False
) -> int:
    """Shows and writes the result, and returns the exit code. A pass whose files are not written is an error."""
    with destinations.keeping_stdout():
        terminal.show(result)
        if to_github and under_actions():
            from instep.cli import github_report

            github_report.annotate(result)
            github_report.append_summary(result)
    outputs = {"--json": result_text(result).encode(), **(reports or {})}
    if under_actions():
        outputs = {option: inert_document(content.decode()).encode() for option, content in outputs.items()}
    try:
        destinations.write(outputs)
    except (InputError, OSError) as error:
        kept = f" The result is in {result.about['folder']}." if "folder" in result.about else ""
        print(f"instep: The output was not written. {error}{kept}", file=sys.stderr)
        return worst([result.verdict, Verdict.ERROR]).exit_code
    return result.verdict.exit_code
