"""The step check against the stored trace of an accepted run."""

from collections.abc import Collection

from instep.launch.training import Runner
from instep.records.computation import Computation
from instep.records.plan import Plan
from instep.records.setups import Setup, Training
from instep.records.trace import Computed, RankTrace
from instep.stepcheck import obstacles
from instep.stepcheck.changes import as_changes
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.diagnosis import Diagnosis, diagnose
from instep.stepcheck.evidence import UNEXPLAINED
from instep.stepcheck.layouts.assembly import assembled_pair
from instep.stepcheck.locating import computations_of, recording, to_search_for, with_place
from instep.stepcheck.measure import logged
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.walk import measure
from instep.stepcheck.obstacles import Stopped
from instep.stepcheck.places.search import for_storing, like_a_stored_one
from instep.stepcheck.sides import Side
from instep.stepcheck.trainings import DEFAULT_STEPS, Trainings, side_of, sides_of


def record_steps(runner: Runner, setup: Setup, steps: int | None = None) -> Training:
    """A pinned run whose trace can be stored.

    No later run can add to it, so its kinks are smoothed at once, and its epochs are short if the script allows.
    """
    trainings, plan = Trainings(runner, setup, setup), Plan.step_check(steps or DEFAULT_STEPS).confirming()
    training, _ = trainings.bear_controls(plan.controlling(short_epochs=True))
    return trainings.bear_pins(plan)[0] if training.status == "crashed" and training.traces else training


def add_operations(runner: Runner, recorded: Training) -> None:
    """Puts those of the first step into its traces, by which a later change is traced to its line."""
    for trace, run in zip(recorded.traces, _first_step(runner, recorded), strict=False):
        trace.computed = Computed(for_storing(run).to_json())


def _first_step(runner: Runner, recorded: Training) -> list[Computation]:
    trainings = Trainings(runner, recorded.setup, recorded.setup)
    try:
        return computations_of(trainings.bear_controls(recording(recorded.plan, side_of(recorded), 0))[0])
    finally:
        trainings.discard_files()


def check_steps_against(
    runner: Runner, setup: Setup, accepted: list[RankTrace], *, strict: bool = False, allow: Collection[str] = ()
) -> Diagnosis | Stopped:
    """Tonight's run against a trace from `record_steps`."""
    training = record_steps(runner, setup, accepted[0].facts.budget)
    if stopped := obstacles.of_any_side("candidate", training):
        return stopped
    plan = training.plan
    tonight, stored = assembled_pair(side_of(training), Side(accepted), one_layout=True)
    samples = count_samples(tonight, None)
    table = measure(tonight, stored, samples)
    if table.figures.of("unknown", "evaluation") or apply_rules(table).has(*UNEXPLAINED):
        twin = runner.train("steps-nudged", setup, plan.nudged())
        if twin.ok:
            noise = measure(sides_of(twin, training)[0], tonight, samples).as_noise()
            table = measure(tonight, stored, samples, noise=noise)
            table.figures = table.figures.without(logged.unsteady(tonight, side_of(twin)))
    if table.figures.of("unknown") and tonight.facts.evaluates:
        shaken = runner.train("steps-shaken", setup, plan.controlling(shaken_evaluation=True, no_compile=True))
        if shaken.ok:
            table.figures = logged.of_evaluations(table.figures, tonight, side_of(shaken))
    diagnosis = diagnose(setup, None, as_changes(apply_rules(table)), strict=strict, allow=allow)
    if (
        not (fault := to_search_for(diagnosis))
        or fault.record
        or tonight.is_split
        or not all(trace.computed for trace in accepted)
    ):
        return diagnosis
    theirs = [Computation.from_json(trace.computed.computation) for trace in accepted if trace.computed]
    ours = list(map(like_a_stored_one, _first_step(runner, training)))
    return with_place(diagnosis, fault, ours if len(ours) == len(theirs) else [], theirs, same_code=False)
