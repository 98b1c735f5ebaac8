"""The step check against the stored trace of an accepted run."""

from collections.abc import Collection

from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup, Training
from instep.records.trace import RankTrace
from instep.stepcheck import obstacles
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.diagnosis import Diagnosis, diagnose
from instep.stepcheck.evidence import UNEXPLAINED
from instep.stepcheck.measure import logged
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.walk import measure
from instep.stepcheck.obstacles import Stopped
from instep.stepcheck.sides import Side
from instep.stepcheck.trainings import DEFAULT_STEPS, Trainings, plan_of, side_of


def record_steps(runner: Runner, setup: Setup, steps: int | None = None) -> Training:
    """A pinned run whose trace can be stored.

    No later run can add to it, so its kinks are smoothed at once, and its epochs are short if the script allows.
    """
    trainings, plan = Trainings(runner, setup, setup), Plan.step_check(steps or DEFAULT_STEPS).confirming()
    training, _ = trainings.bear_controls(plan.controlling(short_epochs=True))
    return trainings.bear_pins(plan)[0] if training.status == "crashed" and training.traces else training


def check_steps_against(
    runner: Runner, setup: Setup, accepted: list[RankTrace], *, strict: bool = False, allow: Collection[str] = ()
) -> Diagnosis | Stopped:
    """Tonight's run against a trace from `record_steps`."""
    training = record_steps(runner, setup, accepted[0].facts.budget)
    if stopped := obstacles.of_any_side("candidate", training):
        return stopped
    plan, tonight, stored = plan_of(training), side_of(training), Side(accepted)
    samples = count_samples(tonight, None)
    table = measure(tonight, stored, samples)
    if table.figures.of("unknown", "evaluation") or apply_rules(table).has(*UNEXPLAINED):
        twin = runner.train("steps-nudged", setup, plan.nudged())
        if twin.ok:
            table = measure(tonight, stored, samples, noise=measure(side_of(twin), tonight, samples).as_noise())
            table.figures = table.figures.without(logged.unsteady(tonight, side_of(twin)))
    if table.figures.of("unknown") and tonight.facts.evaluates:
        shaken = runner.train("steps-shaken", setup, plan.controlling(shaken_evaluation=True, no_compile=True))
        if shaken.ok:
            table.figures = logged.of_evaluations(table.figures, tonight, side_of(shaken))
    return diagnose(setup, None, apply_rules(table), strict=strict, allow=allow)
