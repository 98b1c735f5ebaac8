"""Finds a suite, reads it, and refuses every mistake that shows before a training starts."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from instep import configs
from instep.errors import InputError
from instep.launch.engines.local import default_ranks
from instep.records.guarding import chosen_guard
from instep.records.paths import user_path
from instep.records.secret_rules import in_text
from instep.records.secrets import Concealer, conceal_text
from instep.records.setups import Setup
from instep.runs.owners import Owner
from instep.suite.cases import MAX_CASES, Case, expand, expanded_size
from instep.suite.document import MAX_BYTES, read_document
from instep.suite.mistakes import explain, suggestion
from instep.suite.models import SuiteFile
from instep.text import decode

FORMAT = 1
FILE_NAME = "suite.yaml"
MAX_EXPANDED = 4_000_000  # characters, over all cells of all matrices


@dataclass(frozen=True)
class Suite:
    name: str
    path: Path
    settings: SuiteFile
    cases: list[Case]
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by case: the checks that were not chosen
    other_cases: list[str] = field(default_factory=list)  # that were not chosen

    @cached_property
    def owner(self) -> Owner:
        """What its runs are kept and found under."""
        return Owner.of(self.name, self.path)

    def only(self, names: Sequence[str]) -> "Suite":
        """The suite with the named cases alone; all of them where none is named. A matrix answers to its own name."""
        known = list(dict.fromkeys(name for case in self.cases for name in (case.family, case.name)))
        names = [name if name in known else conceal_text(name) for name in names]
        for name in names:
            if name not in known:
                raise InputError(f"{self.path} has no case `{name}`. {suggestion(name, known)}")
        others = [case.name for case in self.cases if names and {case.name, case.family}.isdisjoint(names)]
        return replace(self, cases=[case for case in self.cases if case.name not in others], other_cases=others)


def ready_suites() -> dict[str, Path]:
    return {path.parent.name: path for path in sorted(Path(configs.__file__).resolve().parent.glob(f"*/{FILE_NAME}"))}


def find_suite(suite: str | Path) -> Path:
    """The file for a path, for a folder that holds a suite.yaml, or for the name of a ready suite."""
    path, ready = Path(os.path.abspath(user_path(suite))), ready_suites()
    for place in (path / FILE_NAME, path, ready.get(str(suite))):
        if place and os.path.isfile(place):
            return place
    problem = f"is a folder with no {FILE_NAME}" if os.path.isdir(path) else "does not exist"
    raise InputError(f"The suite {path} {problem}. Give a suite file, or a ready suite: {', '.join(ready)}.")


def load_suite(suite: str | Path) -> Suite:
    path = find_suite(suite)
    try:
        return _load(path)
    except InputError:  # its message may quote the file
        with Concealer(in_text(_text_of(path))).errors():
            raise


def _text_of(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return decode(file.read(MAX_BYTES))
    return ""


def _load(path: Path) -> Suite:
    document = read_document(path)
    if str(version := document.data.get("format", "")).isdecimal() and int(version[:9]) > FORMAT:
        raise InputError(f"{path} is a suite of format {version}. Upgrade instep to read it.")
    try:
        # As in Docker Compose, keys that start with x- hold what the cases share through YAML's anchors.
        settings = SuiteFile.model_validate({key: item for key, item in document.data.items() if key[:2] != "x-"})
    except ValidationError as error:
        raise InputError(explain(error, SuiteFile, document)) from None
    if settings.require_gpus and settings.engine.cpu:
        raise InputError(document.located(("require_gpus",), "`require_gpus` contradicts the engine's `cpu`."))
    engine = settings.engine

    def ranks(setup: Setup) -> int:
        if engine.kind == "slurm":
            return max(2, (engine.nodes or 1) * (engine.gpus_per_node or 1))
        return default_ranks(setup)

    guard = settings.guard or chosen_guard()
    cases: dict[str, Case] = {}
    size = 0
    for index, entry in enumerate(settings.cases):
        try:
            if (size := size + expanded_size(entry)) > MAX_EXPANDED:
                raise InputError("with its aliases and matrices written out, the suite is too large. Split it.")
            for case in expand(entry, path.parent, ranks, guard):
                if cases.setdefault(case.name, case) is not case:
                    raise InputError(f"there is already a case `{case.name}`. Give each case a `name` of its own.")
            if len(cases) > MAX_CASES:
                raise InputError(f"a suite may have {MAX_CASES:,} cases. Split it.")
        except InputError as error:
            raise InputError(document.located(("cases", index), str(error))) from None
    name = settings.name or (path.parent.name if path.name == FILE_NAME else path.stem)
    return Suite(name, path, settings, _knowing_engine(list(cases.values()), settings))


def _knowing_engine(cases: list[Case], settings: SuiteFile) -> list[Case]:
    """A token that a set-up line exports reaches the trainings too."""
    found = tuple(in_text("\n".join(settings.engine.setup))) if settings.engine.kind == "slurm" else ()
    return [
        replace(
            case,
            candidate=replace(case.candidate, engine_secrets=found),
            reference=case.reference and replace(case.reference, engine_secrets=found),
        )
        for case in cases
    ]
