"""Evidence as a finding."""

import inspect
from dataclasses import fields

from instep.records.results import Finding, Severity
from instep.render.steps import data, gradients, keras, metrics, rates, tensors, undecided
from instep.render.steps.phrases import Words
from instep.stepcheck.evidence import Evidence, InTensors
from instep.stepcheck.sides import Side

_SUBJECTS = (data, gradients, tensors, rates, metrics, undecided)


def as_finding(found: Evidence, severity: Severity, candidate: Side) -> Finding:
    words = next(filter(None, (subject.words(found) for subject in _SUBJECTS)), None)
    message, hint = keras.reworded(words, found, candidate) if words else _as_declared(found)
    return Finding(
        cause=found.cause,
        stage=found.stage,
        message=message,
        hint=hint,
        severity=severity,
        step=found.step,
        ranks=found.ranks,
        tensor=found.tensor,
        metric=found.metric,
        observed=found.observed,
        limit=found.limit,
    )


def _as_declared(found: Evidence) -> Words:
    """For evidence with no words here: its docstring, and the values of its fields."""
    what, *advice = (" ".join(part.split()) for part in (inspect.getdoc(type(found)) or "").split("\n\n"))
    values = {field.name: getattr(found, field.name) for field in fields(found)}
    for name in ("step", "record", "ranks"):  # the headline and the JSON have these
        del values[name]
    if isinstance(found, InTensors):
        values["tensors"] = f"{values.pop('count')} of {values.pop('total')}"
    shown = [
        f"{name.replace('_', ' ')}: {format(value, '.6g' if isinstance(value, float) else '')}"
        for name, value in values.items()
        if value is not None
    ]
    line = "; ".join(shown)
    return Words(f"{what}\n{line[0].upper()}{line[1:]}." if line else what, "\n".join(advice))
