"""Did the training write the files that it should, as often as it should, and the same as its reference?"""

import filecmp
import glob
import os
from collections.abc import Mapping
from pathlib import Path

from instep.gates.gate import Gate
from instep.gates.outputs.options import FileRule, Files
from instep.gates.outputs.text import first_difference, limit_of
from instep.gates.scorecard import Scorecard
from instep.launch.refusals import remark
from instep.records.numbers import counted
from instep.records.results import CheckResult
from instep.records.setups import Training
from instep.text import decode

LARGEST_TEXT = 50_000_000  # bytes; a larger file is compared byte for byte


def check_files(rules: Mapping[str, FileRule], candidate: Training, reference: Training | None) -> CheckResult:
    card = Scorecard("files")
    for pattern, rule in rules.items():
        ours = written(candidate, pattern)
        observed, wanted = counted(len(ours), "file"), "at least 1" if rule.count is None else f"exactly {rule.count}"
        if candidate.refused and len(ours) < (1 if rule.count is None else rule.count):
            card.undecided(pattern, observed, wanted, "write-refused", remark(candidate.refused))
        elif not ours and rule.count != 0:
            hint = "Paths start from the case's folder. A file that was there before the training doesn't count."
            message = f"The training wrote nothing that matches {pattern}."
            card.failed(pattern, observed, wanted, "file-missing", message, hint=hint)
        elif rule.count not in (None, len(ours)):
            message = f"{pattern} matches {observed}, not {rule.count}: {', '.join(list(ours)[:5])}."
            hint = "Let only the chief write it." if len(ours) > (rule.count or 0) > 0 else ""
            card.failed(pattern, observed, wanted, "file-count", message, hint=hint)
        elif not (rule.compares and reference):
            card.passed(pattern, observed, wanted)
        elif difference := _difference(ours, written(reference, pattern), rule):
            card.failed(pattern, "differs", limit_of(rule), "file-differs", difference)
        else:
            card.passed(pattern, f"{observed}, the same", limit_of(rule))
    return card.result()


def written(training: Training, pattern: str) -> dict[str, Path]:
    """The files that this training wrote and that match, by their path below the pattern's fixed part."""
    setup = training.setup
    for field, value in {"{output}": training.files.output, "{ranks}": setup.ranks, "{seed}": setup.seed}.items():
        pattern = pattern.replace(field, glob.escape(str(value)))
    parts = Path(os.path.expanduser(pattern)).parts or ("*",)
    fixed = next((place for place, part in enumerate(parts) if set(part) & set("*?[")), len(parts) - 1)
    folder = training.files.as_written(setup.cwd.joinpath(*parts[:fixed]))
    matches = [folder / name for name in glob.glob(os.path.join(*parts[fixed:]), root_dir=folder, recursive=True)]
    files = (file for match in matches for file in (match.rglob("*") if match.is_dir() else [match]))
    # A file that the script only opened or moved is a copy of the user's, and has kept its time.
    began = training.files.plan.stat().st_mtime_ns
    fresh = (file for file in files if file.is_file() and file.stat().st_mtime_ns >= began)
    return {str(file.relative_to(folder)): file for file in sorted(fresh)}


def _difference(ours: dict[str, Path], theirs: dict[str, Path], rule: FileRule) -> str:
    if len(ours) == len(theirs) == 1:  # its name may hold a time or the number of ranks
        theirs = dict(zip(ours, theirs.values(), strict=True))
    if lone := sorted(ours.keys() ^ theirs.keys()):
        return f"Only the {'candidate' if lone[0] in ours else 'reference'} wrote {lone[0]}."
    for name, path in ours.items():
        if filecmp.cmp(path, theirs[name], shallow=False):
            continue
        lines, expected = _lines(path), _lines(theirs[name])
        if lines is None or expected is None:
            return f"{name} differs from the reference's, byte for byte."
        if difference := first_difference(lines, expected, rule):
            return f"{name} differs from the reference's.\n{difference}"
    return ""


def _lines(path: Path) -> list[str] | None:
    if path.stat().st_size > LARGEST_TEXT:
        return None
    text = decode(path.read_bytes())
    return None if "\0" in text else text.splitlines()


FILES = Gate(
    name="files",
    options=Files,
    judge=lambda histories, rules: check_files(rules, histories.candidate, histories.reference),
    needs_reference=lambda rules: any(rule.compares for rule in rules.values()),
    reads_histories=False,
)
