"""A suite cut down to some kinds of check."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from instep.errors import InputError
from instep.suite.cases import Case
from instep.suite.load import Suite
from instep.suite.mistakes import suggestion
from instep.suite.models import Checks


def only_checks(suite: Suite, kinds: Sequence[str]) -> Suite:
    """The cases that have one of the kinds, without their other checks. The whole suite where no kind is named."""
    if not kinds:
        return suite
    present = list(dict.fromkeys(name for case in suite.cases for name in case.checks.names))
    for kind in kinds:
        if kind not in Checks.model_fields:
            raise InputError(f"There is no kind of check `{kind}`. {suggestion(kind, sorted(Checks.model_fields))}")
        if kind not in present:
            raise InputError(
                f"No chosen case of {suite.path} has the check `{kind}`. "
                f"Add it to a case's `checks`, or choose among: {', '.join(present)}."
            )
    others = {case.name: [name for name in case.checks.names if name not in kinds] for case in suite.cases}
    return replace(
        suite,
        cases=[_without(case, others[case.name]) for case in suite.cases if others[case.name] != case.checks.names],
        left_out={case: names for case, names in others.items() if names},
    )


def _without(case: Case, names: Collection[str]) -> Case:
    checks = case.checks.model_copy(update=dict.fromkeys(names))
    full = replace(
        case.full, parity=checks.parity, accuracy=checks.accuracy, speed=checks.speed, comparing=tuple(checks.comparing)
    )
    return replace(case, checks=checks, full=full)
