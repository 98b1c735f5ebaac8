"""How a command that reached a verdict hands it over."""

import sys
from collections.abc import Mapping

from instep.errors import InputError
from instep.records.results import Result, Verdict, worst
from instep.render import terminal
from instep.runs.destinations import Destinations
from instep.runs.store import result_text


def deliver(result: Result, destinations: Destinations, reports: Mapping[str, bytes] | None = None) -> int:
    """Shows and writes the result, and returns the exit code. A pass whose files are not written is an error."""
    with destinations.keeping_stdout():
        terminal.show(result)
    try:
        destinations.write({"--json": result_text(result), **(reports or {})})
    except (InputError, OSError) as error:
        kept = f" The result is in {result.about['folder']}." if "folder" in result.about else ""
        print(f"instep: The output was not written. {error}{kept}", file=sys.stderr)
        return worst([result.verdict, Verdict.ERROR]).exit_code
    return result.verdict.exit_code
