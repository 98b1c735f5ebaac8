"""Evidence as a finding."""

import inspect
from dataclasses import fields

from instep.records.results import Finding, Severity
from instep.render.steps import data, gradients, keras, layouts, metrics, rates, since_baseline, tensors, undecided
from instep.render.steps.phrases import Words
from instep.stepcheck.evidence import Evidence, InTensors
from instep.stepcheck.sides import Side

_SUBJECTS = (data, gradients, tensors, rates, metrics, undecided)


def as_finding(found: Evidence, severity: Severity, candidate: Side, since: str | None = None) -> Finding:
    """`since` names the stored run that stood in for a reference."""
    words = layouts.words(found, candidate) or next(filter(None, (subject.words(found) for subject in _SUBJECTS)), None)
    message, hint = keras.reworded(words, found, candidate) if words else _as_declared(found)
    if since and (change := since_baseline.words(found, since)):
        message, hint = change
    mesh = layouts.mesh_of(candidate, found.ranks)
    if mesh and severity == "fault":
        message += f"\n{layouts.in_the_mesh(mesh)}"
    return Finding(
        cause=found.cause,
        stage=found.stage,
        message=message,
        hint=hint,
        severity=severity,
        step=found.step,
        ranks=found.ranks,
        mesh={str(rank): place for rank, place in mesh.items()},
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
