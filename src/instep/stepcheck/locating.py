"""Runs a failing step once more, with every operation recorded, to find its place."""

from collections.abc import Sequence
from dataclasses import replace

from instep.errors import MachineError
from instep.launch.matching import Matching
from instep.records.computation import Computation
from instep.records.plan import Plan
from instep.records.setups import Training
from instep.stepcheck.diagnosis import Diagnosis
from instep.stepcheck.evidence import Evidence, Reading
from instep.stepcheck.inquiry import Experiment, Outcome, Question
from instep.stepcheck.places.search import search
from instep.stepcheck.rules.clipping import ClippedByAnotherNorm, ClippedByHand, ClippedOtherwise
from instep.stepcheck.rules.not_finite import NotFinite
from instep.stepcheck.rules.scale import Scaled
from instep.stepcheck.rules.unexplained import LossDiffers
from instep.stepcheck.sides import Side
from instep.stepcheck.trainings import Trainings

_OF_CLIPPING = (ClippedOtherwise, ClippedByHand, ClippedByAnotherNorm)


def located(diagnosis: Diagnosis, trainings: Trainings, plan: Plan, matching: Matching) -> Diagnosis:
    if matching.deal != "joined" or not (fault := to_search_for(diagnosis)):
        return diagnosis
    side = diagnosis.table.candidate
    if side.is_split and (side.facts.pipelined or not isinstance(fault, LossDiffers)):
        return diagnosis  # the search needs ranks that make the same calls
    plan = recording(plan, diagnosis.table.candidate, fault.record or 0)
    try:
        if not isinstance(trainings.run(Experiment(Question.PLACE, plan, matching), fall_back=False), Outcome):
            return diagnosis
    except MachineError:
        if trainings.runner.cancelled():
            raise
        return diagnosis  # the verdict stands
    assert trainings.leader
    is_same = diagnosis.reference is not None and diagnosis.reference.is_but_for_its_ranks(diagnosis.candidate)
    ours, theirs = computations_of(trainings.leader), computations_of(trainings.made[-1])
    return with_place(diagnosis, fault, ours, theirs, same_code=is_same)


def to_search_for(diagnosis: Diagnosis) -> Evidence | None:
    """The first fault that lies between the model's input and its gradient."""
    for fault in diagnosis.faults:
        is_in_the_passes = isinstance(fault, Reading) and not isinstance(fault, _OF_CLIPPING)
        if fault.record is not None and (is_in_the_passes or (isinstance(fault, NotFinite) and fault.stage == "loss")):
            return fault
    return None


def recording(plan: Plan, side: Side, record: int) -> Plan:
    """Optimizers that take turns may work on each other's results, so it begins with the step's first."""
    step = side.records[record][0].step
    first = next(place for place, steps in enumerate(side.records) if steps[0].step == step)
    plan = plan.controlling(smooth_kinks=True, no_compile=True, shaken_evaluation=False)
    return replace(plan, steps=step + 1).observing(computation=(first, record))


def computations_of(training: Training) -> list[Computation]:
    """Of all ranks, or of none."""
    stored = training.files.messages("computation")
    is_whole = training.ok and len(stored) == len(training.traces)
    return [Computation.from_json(stored[rank]) for rank in sorted(stored)] if is_whole else []


def with_place(
    diagnosis: Diagnosis,
    fault: Evidence,
    ours: Sequence[Computation],
    theirs: Sequence[Computation],
    *,
    same_code: bool,
) -> Diagnosis:
    table = diagnosis.table
    row = table.rows[fault.record] if fault.record is not None and fault.record < len(table.rows) else None
    ratios = row.gradients.ratios() if row and row.gradients else {}
    differing = {name for name, ratio in ratios.items() if ratio > 1}
    is_scaled = isinstance(fault, Scaled) and fault.everywhere
    if not (ours and theirs):
        return diagnosis
    side = table.candidate
    about = {"coarse": side.is_coarse, "is_scaled": is_scaled, "is_split": side.is_split}
    place = search(ours, theirs, differing, same_code=same_code, **about)
    return replace(diagnosis, places=[(fault, place)]) if place and (place.module or place.lines) else diagnosis
