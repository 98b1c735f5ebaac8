import pytest
from steps import examples as shown
from steps.made_up import ALL, ALONE, Pair, disturbed, epochs, facts, logs, steps, times, together

from instep.launch.matching import Matching
from instep.records.plan import Plan
from instep.stepcheck.experiments import Inquiry, Outcome, better_accumulation, learn, next_experiment

HEALTHY = together()
SHORT_EPOCHS = epochs(length=2, dropped=8)
AFTER_A_COLLECTIVE = logs("val_loss", 0.5, None, 0.6, collectives=1)


def inquire(first, *, other_script=False, **answers):
    """Runs the experiments that are asked for. Each gives the first pair again, unless `answers` has another."""
    outcome = Outcome(*Pair.healthy(first).sides(), Plan.step_check(40), Matching())
    inquiry, asked = Inquiry.after_first_pair(outcome, other_script=other_script), {}
    while experiment := next_experiment(inquiry):
        assert next_experiment(inquiry) == experiment
        name = experiment.question.name.lower()
        asked[name] = experiment
        sides = Pair.healthy(answers.get(name, first)).sides()
        inquiry = learn(inquiry, experiment, Outcome(*sides, experiment.plan, experiment.matching))
    return asked, [(one.cause, one.weight) for one in inquiry.conclusion().evidence]


@pytest.mark.parametrize(
    "first", [HEALTHY, shown.UNSYNCED, shown.APART, times("gradient", 2), shown.clipped(0.7, 0.7), shown.DECAYS]
)
def test_one_pair_is_enough_where_nothing_is_in_doubt(first):
    assert inquire(first)[0] == {}


def test_a_factor_that_is_no_count_is_confirmed_under_other_pins():
    asked, found = inquire(times("gradient", 1.01))
    plan = asked["recurs"].plan
    assert (list(asked), found) == (["recurs"], [("gradient-scale", "fault")])
    assert (plan.controls.pin_seed, plan.controls.smooth_kinks, plan.observed.backward_passes) == (1, True, True)


def test_the_second_pair_can_name_a_gap():
    asked, found = inquire(shown.weighted(0.25, 0.75, on=ALONE), recurs=shown.UNEQUAL)
    assert (list(asked), found) == (["recurs"], [("unequal-weighting", "fault")])


def test_a_gap_that_does_not_recur_is_dropped():
    asked, found = inquire(shown.NOISY, recurs=HEALTHY)
    assert (list(asked), found) == (["recurs"], [])


@pytest.mark.parametrize(("rounding", "found"), [(1e-6, [("gradient-differs", "fault")]), (1e-3, [])])
def test_a_gap_that_recurs_is_held_against_what_rounding_does(rounding, found):
    asked, evidence = inquire(disturbed("gradient", 1e-3), rounding=disturbed("gradient", rounding, on=ALONE))
    assert (list(asked), evidence) == (["recurs", "rounding"], found)
    assert asked["rounding"].plan == asked["recurs"].plan.nudged()


def test_a_figure_that_no_two_runs_repeat_is_a_timing():
    asked, found = inquire(logs("eval/latency", 0.5, 0.5, 0.6), rounding=logs("eval/latency", None, None, 0.7))
    assert (list(asked), found) == (["recurs", "rounding"], [])


@pytest.mark.parametrize(("of_the_shard", "cause"), [(0.5, "metric-not-reduced"), (0.4, "metric-differs")])
def test_a_figure_is_held_against_rank_0s_shard(of_the_shard, cause):
    asked, found = inquire(AFTER_A_COLLECTIVE, one_shard=logs("val_loss", None, None, of_the_shard))
    assert (list(asked), found) == (["recurs", "one_shard"], [(cause, "fault")])
    assert asked["one_shard"].matching.evaluate_rank == 0


def test_a_start_that_repeats_is_a_fault():
    asked, found = inquire(shown.OTHER_START)
    assert (list(asked), asked["repeatable"].plan.steps) == (["repeatable"], 1)
    assert ("start-differs", "fault") in found


def test_a_start_that_does_not_repeat_is_redrawn():
    asked, found = inquire(shown.OTHER_START, repeatable=HEALTHY, redrawn=HEALTHY)
    assert (list(asked), found) == (["repeatable", "redrawn"], [("start-differs", "note")])
    assert (list(asked["redrawn"].plan.controls.redrawn_weights), asked["redrawn"].plan.steps) == (["head"], 40)


def test_a_start_in_shards_is_redrawn_at_once_and_stays_so():
    asked, _ = inquire(
        together(shown.OTHER_START, facts(initialised_in_shards=True)), redrawn=shown.NOISY, recurs=HEALTHY
    )
    assert list(asked) == ["redrawn", "recurs"]
    assert list(asked["recurs"].plan.controls.redrawn_weights) == ["head"]


def test_samples_are_copied_but_not_to_another_script_with_the_same_data_set():
    first = together(shown.OTHER_DATA, shown.NOISY)
    asked, found = inquire(first, same_samples=HEALTHY)
    assert (asked["same_samples"].plan.observed.sample_copies, found) == (True, [])
    assert inquire(first, other_script=True)[0] == {}


def test_an_evaluation_that_was_shortened_otherwise_is_run_whole():
    first = together(logs("val_loss", 0.5, 0.5, 0.6), epochs(at=[2], dropped=3, fingerprints=[[100]]))
    asked, found = inquire(first, same_samples=logs("val_loss", 0.6, 0.6, 0.6))
    assert (asked["same_samples"].plan.controls.whole_loaders, found) == (("validation",), [])


@pytest.mark.parametrize(("whole", "found"), [(HEALTHY, []), (shown.DECAYS, [("schedule-differs", "fault")])])
def test_a_schedule_that_differs_within_a_short_epoch_must_differ_in_a_whole_one(whole, found):
    asked, evidence = inquire(together(SHORT_EPOCHS, shown.DECAYS), whole_epochs=whole)
    assert (asked["whole_epochs"].plan.controls.whole_loaders, evidence) == (("train",), found)


def test_a_schedule_that_differs_as_an_epoch_begins_needs_no_whole_one():
    assert inquire(together(SHORT_EPOCHS, steps(at=[2, 3], lr=[0.05])))[0] == {}


@pytest.mark.parametrize(("batches", "dropped", "better"), [(1, 7, None), (3, 9, None), (3, 8, 3), (10, 8, 8)])
def test_short_epochs_are_fitted_to_the_accumulation(batches, dropped, better):
    pair = Pair.healthy(epochs(length=10, dropped=dropped), steps(ALL, fetched=list(range(12 * batches))))
    assert better_accumulation(pair.sides()[0], 1) == better
