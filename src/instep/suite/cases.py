"""A suite's entries as cases that are ready to run: the matrix expanded, the paths absolute, both sides set up."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from instep.errors import InputError
from instep.gates.full_options import FullOptions
from instep.records.containers import Container, image_at
from instep.records.guarding import GuardChoice
from instep.records.paths import user_path
from instep.records.secret_rules import in_settings
from instep.records.secrets import Concealer, distinct
from instep.records.setups import Setup
from instep.suite.document import MAX_BYTES
from instep.suite.models import MAX_RANKS, CaseEntry, Checks, ExpectedFailure, Reference, Side

MAX_CASES = 1000
_FILLED_LATER = ("port", "output", "seed", "nodes", "node_rank", "ranks_per_node", "master_addr")
_BATCH_OPTION = re.compile(r"batch|(^|[-_.])(bs|bsz|b|gbs|mbs)$|accum", re.IGNORECASE)

Cell = dict[str, tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str  # with its cell of the matrix: "convnet[ranks=2,lr=0.1]"
    family: str  # as written in the file
    candidate: Setup
    reference: Setup | None
    checks: Checks
    full: FullOptions
    allow: tuple[str, ...]
    secrets: dict[str, str]  # the name of each variable's Secret block
    expect_failure: ExpectedFailure | None

    @property
    def sides(self) -> list[Setup]:
        return [self.candidate, self.reference] if self.reference else [self.candidate]

    @property
    def ranks(self) -> int:
        """The most that any of its trainings has."""
        resized = (options.ranks or 1 for options in (self.checks.resume, self.checks.reload) if options)
        return max([*(side.ranks for side in self.sides), *resized])

    @property
    def concealer(self) -> Concealer:
        return Concealer(secret for side in self.sides for secret in side.concealer.found)


def expanded_size(entry: CaseEntry) -> int:
    """Roughly the characters that `expand` goes through: the whole entry, for each axis of each cell."""
    cell = sum(len(key) + max(len(str(value)) for value in values) for key, values in entry.matrix.items())
    cells = min(math.prod(map(len, entry.matrix.values())), MAX_CASES)
    return cells * (len(_settings_of(entry)) * max(1, len(entry.matrix)) + cell)


def _settings_of(entry: CaseEntry) -> str:
    return entry.model_dump_json(exclude={"matrix"}, exclude_defaults=True)


def expand(entry: CaseEntry, folder: Path, default_ranks: Callable[[Setup], int], guard: GuardChoice) -> list[Case]:
    if (count := math.prod(map(len, entry.matrix.values()))) > MAX_CASES:
        raise InputError(f"the matrix makes {count:,} cases, and a suite may have {MAX_CASES:,}.")
    axes = [[_axis_value(entry, key, value) for value in values] for key, values in entry.matrix.items()]
    cells = (dict(zip(entry.matrix, values, strict=True)) for values in itertools.product(*axes))
    cases = [_case(entry, cell, folder, default_ranks, guard) for cell in cells]
    names = distinct(case.name for case in cases)
    return [
        replace(case, name=name, full=replace(case.full, case=name)) for case, name in zip(cases, names, strict=True)
    ]


def _axis_value(entry: CaseEntry, key: str, value: Any) -> tuple[str, ...]:
    if key == "args":
        try:
            words = shlex.split(value) if isinstance(value, str) else value
        except ValueError as error:
            raise InputError(f"the matrix's `{value}` can't be split into arguments: {error}.") from None
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            return tuple(words)
        raise InputError("the matrix's `args` must be a list of argument lists, such as [[--lr, 0.1], [--lr, 0.2]].")
    if not isinstance(value, str):
        raise InputError(f"the matrix's `{key}` must be a list of plain values.")
    if key == "ranks" and not (re.fullmatch(r"\d{1,9}", value) and 1 <= int(value) <= MAX_RANKS):
        raise InputError(f"the matrix's `ranks` must be whole numbers from 1 to {MAX_RANKS}, not `{value}`.")
    if key in _FILLED_LATER:
        raise InputError(f"instep fills in {{{key}}} itself. Give the matrix's `{key}` another name.")
    if key != "ranks" and not key.startswith("-") and f"{{{key}}}" not in _settings_of(entry):
        raise InputError(
            f"nothing uses the matrix's `{key}`. Write `--{key}` to pass it as an option, "
            f'or put "{{{key}}}" in the arguments.'
        )
    return (value,)


def _case(
    entry: CaseEntry, cell: Cell, folder: Path, default_ranks: Callable[[Setup], int], guard: GuardChoice
) -> Case:
    ranks = int(cell["ranks"][0]) if "ranks" in cell else entry.ranks
    common = Setup(
        cwd=folder,
        ranks=ranks or 0,
        force_ranks=ranks is not None,
        timeout=entry.timeout,
        max_steps=entry.max_steps,
        trackers=entry.trackers,
        guard=guard,
        seed=entry.seeds[0] if entry.seeds else 0,
    )
    candidate = _overlay(common, entry, cell, folder)
    candidate = replace(candidate, ranks=ranks or default_ranks(candidate))
    reference = _reference(candidate, entry.reference, cell, folder) if entry.reference else None
    family, name = _names(entry, cell, [candidate, reference] if reference else [candidate])
    checks = entry.checks
    full = FullOptions(
        case=name,
        parity=checks.parity,
        accuracy=checks.accuracy,
        speed=checks.speed,
        history=entry.history,
        baseline=entry.baseline,
        seeds=entry.seeds or (),
        folder=folder,
        has_reference=reference is not None,
        comparing=tuple(checks.comparing),
    )
    for path in filter(None, (entry.history.path if entry.history else None, *(checks.files or ()))):
        user_path(path, candidate.cwd)  # they are looked for only once the trainings are over
    if entry.baseline:
        user_path(entry.baseline.path, folder)
    if checks.comparing and not reference:
        raise InputError(f"the {checks.comparing[0]} check has nothing to compare with. Give the case a reference.")
    full.verify(candidate.ranks, reference.ranks if reference else None)
    if checks.steps and not (reference or entry.baseline):
        raise InputError("the step check has nothing to compare with. Give the case a reference or a baseline.")
    return Case(
        name=name,
        family=family,
        candidate=candidate,
        reference=reference,
        checks=checks,
        full=full,
        allow=entry.allow,
        secrets=entry.secrets,
        expect_failure=entry.expect_failure,
    )


def _names(entry: CaseEntry, cell: Cell, sides: list[Setup]) -> tuple[str, str]:
    """The case's name without its cell, and with it. Baselines go by them, so the shell's secrets play no part."""
    found = (secret for side in sides for secret in in_settings((*side.command, *side.args), side.env))
    concealer = Concealer(found)
    command = " ".join(concealer.words(entry.command or ()))
    family = entry.name or (Path(entry.script).stem if entry.script else entry.module or command)
    labels = (" ".join(words) if key == "args" else f"{key.lstrip('-')}={words[0]}" for key, words in cell.items())
    return family, f"{family}[{concealer.text(','.join(labels))}]" if cell else family


def _overlay(setup: Setup, side: Side, cell: Cell, folder: Path) -> Setup:
    """`setup` with what the side sets for itself."""

    def fill(text: str) -> str:
        for key, words in cell.items():
            if key in ("ranks", "args"):
                continue
            if text.count(f"{{{key}}}") * len(words[0]) > MAX_BYTES:
                raise InputError(f"filling in {{{key}}} makes a text of over {MAX_BYTES // 1024} KiB. Shorten it.")
            text = text.replace(f"{{{key}}}", words[0])
        return text

    def locate(path: str) -> Path:
        # Links are kept: a virtual environment's interpreter is one.
        return Path(os.path.abspath(user_path(fill(path), folder)))

    if side.programs:
        script = locate(side.script) if side.script else None
        setup = replace(setup, script=script, module=side.module, command=tuple(map(fill, side.command or ())))
    if side.args is not None or isinstance(side, CaseEntry):
        options = [word for key, words in cell.items() if key.startswith("-") for word in (key, *words)]
        setup = replace(setup, args=(*map(fill, side.args or ()), *cell.get("args", ()), *options))
    if side.python:
        python = fill(side.python)
        setup = replace(setup, python=str(locate(python)) if os.sep in python else python)
    if asked := side.container:
        image, mounts = image_at(fill(asked.image), folder), tuple(str(locate(path)) for path in asked.mounts)
        setup = replace(setup, container=Container(image, asked.runtime, mounts, tuple(map(fill, asked.options))))
    env = setup.env | {name: fill(value) for name, value in side.env.items()}
    return replace(setup, env=env, cwd=locate(side.cwd) if side.cwd else setup.cwd)


def _reference(candidate: Setup, side: Reference, cell: Cell, folder: Path) -> Setup:
    setup = _overlay(replace(candidate, ranks=side.ranks or 1, force_ranks=True), side, cell, folder)
    own_batch = bool(_batch_settings(setup) - _batch_settings(candidate))
    return replace(setup, match_batch=not own_batch if side.match_batch is None else side.match_batch)


def _batch_settings(setup: Setup) -> set[tuple[str, str]]:
    """The options that, by their names, set the batch, with their values."""
    words = [part for word in (*setup.command, *setup.args) for part in word.split("=", 1)]
    pairs = [*itertools.pairwise(words), *setup.env.items()]
    return {(name, value) for name, value in pairs if _BATCH_OPTION.search(name) and value.isdigit()}
