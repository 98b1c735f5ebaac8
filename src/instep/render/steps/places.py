"""A finding, with the module and the line at which it lies."""

import linecache
import os
from dataclasses import replace
from pathlib import Path

from instep.records.computation import Line
from instep.records.results import Finding, SourceLine
from instep.records.setups import Setup
from instep.stepcheck.places.place import Place

_LONGEST_LINE = 160
_SAY_NO_MORE = ("loss-differs", "gradient-differs")  # than that there is a gap, so the place leads


def placed(finding: Finding, place: Place, setup: Setup, since: str | None) -> Finding:
    """`since` names the stored run that stood in for a reference."""
    lines = [_source_line(line, setup) for line in place.lines]
    finding = replace(finding, module=place.module, source=lines[0].shown_as if lines else None, lines=lines)
    if not place.direction:
        return finding
    if finding.cause not in _SAY_NO_MORE:
        return replace(finding, message=finding.message + (f"\nIt begins in {place.module}." if place.module else ""))
    subject = (place.module or "This line") + (f" has changed since {since}: it" if since else "")
    if place.direction == "forward":
        headline = f"{subject} gives another {'output' if place.module else 'result'} from the same input."
    else:
        headline = f"{subject} passes another gradient back, though it gets the same one."
    why = _why(place, since or "the reference")
    message = "\n".join(filter(None, [headline, why, finding.message]))
    return replace(finding, message=message, hint="")


def _why(place: Place, other_side: str) -> str:
    if place.numbers:
        return f"It calls {place.call} with {place.numbers[0]:.6g}, and {other_side} with {place.numbers[1]:.6g}."
    return {
        "mixes-samples": "A sample's result depends on the other samples of its rank.",
        "part": "Each rank computes a part here, and the parts don't make up the whole.",
        "extra": f"It calls {place.call}, and {other_side} doesn't.",
        "missing": f"It leaves out a call of {place.call} that {other_side} makes.",
        "hook": "The hook that is registered here changes the gradient.",
    }.get(place.reason, "")


def _source_line(line: Line, setup: Setup) -> SourceLine:
    linecache.checkcache(line.file)
    text = setup.concealer.text(linecache.getline(*line).strip())
    text = text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."
    return SourceLine(line.file, line.number, f"{_short(line.file, setup)}:{line.number}", text)


def _short(file: str, setup: Setup) -> str:
    if (in_package := file.rpartition(f"-packages{os.sep}")[2]) != file:
        return in_package
    folders = [folder.resolve() for folder in (setup.script and setup.script.parent, setup.cwd) if folder]
    path = Path(file).resolve()
    return next((str(path.relative_to(folder)) for folder in folders if path.is_relative_to(folder)), file)
