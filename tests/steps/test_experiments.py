from dataclasses import replace

import pytest
from steps import examples as shown
from steps.made_up import (
    ALL,
    ALONE,
    RANKS,
    Pair,
    disturbed,
    epochs,
    facts,
    logs,
    replayed,
    steps,
    times,
    together,
    traces,
)

from instep.launch.matching import Matching
from instep.records.facts import Applied
from instep.records.plan import Plan
from instep.records.trace import End
from instep.stepcheck import epoch_ends, fallbacks
from instep.stepcheck.experiments import next_experiment
from instep.stepcheck.inquiry import Inquiry, Outcome, Terms, learn
from instep.stepcheck.sides import Side

HEALTHY = together()
PLAN = Plan.step_check(40)
AUTOCAST = facts(ALL, controls=(Applied.NO_AUTOCAST,))
ENLARGED = facts(ALONE, enlarged=2.0)
SUMMED = together(ENLARGED, times("gradient", 0.5), steps(loss=1.0))
SMALLER_LOSS = together(ENLARGED, shown.NOISY, steps(loss=1.5))
OTHER_DRAW = together(shown.NOISY, facts(unmatched_draws=("train.py:7",)))
LONG_EPOCH = together(traces(end=End("budget", 0.0)), steps(ALL, epoch=0), epochs(length=100, whole_samples=24))


def figure(*values, **about):
    """One that nothing is known about."""
    return together(logs("x", *values, source="wandb", **about), facts(evaluates=True))


def inquiry_into(first, terms=Terms(), **answers):  # noqa: B008
    """Runs the experiments that are asked for. Each gives the first pair again, or its answer; None breaks it."""
    inquiry, asked = Inquiry.after_first_pair(Outcome(*Pair.healthy(first).sides(), PLAN, Matching()), terms), {}
    while experiment := next_experiment(inquiry):
        assert next_experiment(inquiry) == experiment
        name = experiment.question.name.lower()
        asked[name], sides = experiment, (None, None)
        if answer := answers.get(name, replayed() if name == "replay" else first):
            pair = Pair.healthy(answer)
            sides = (pair.sides()[0], Side([pair.replay])) if pair.replay else pair.sides()
        inquiry = learn(inquiry, experiment, Outcome(*sides, experiment.plan, experiment.matching))
    return asked, inquiry


def inquire(first, terms=Terms(), **answers):  # noqa: B008
    asked, inquiry = inquiry_into(first, terms, **answers)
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


def test_weights_that_start_at_zero_and_hide_the_others_are_woken_without_a_note():
    dormant = together(
        times("start", 0, on=ALL, at=[0], names=["head"]), times("gradient", 1e-7, on=ALL, names=["body"])
    )
    asked, found = inquire(dormant, woken=HEALTHY)
    assert (list(asked["woken"].plan.controls.redrawn_weights), found) == (["head"], [])


def test_samples_are_copied_but_not_to_another_script_with_the_same_data_set():
    first = together(shown.OTHER_DATA, shown.NOISY)
    asked, found = inquire(first, same_samples=HEALTHY)
    assert (asked["same_samples"].plan.observed.sample_copies, found) == (True, [])
    assert "same_samples" not in inquire(first, Terms(other_script=True))[0]


@pytest.mark.parametrize(
    ("replay", "found"),
    [(replayed(), []), (replayed(shown.OTHERWISE), [("gradient-differs", "fault")]), (None, [])],
)
def test_a_script_that_was_kept_to_float32_is_replayed_as_it_is(replay, found):
    asked, evidence = inquire(AUTOCAST, replay=replay)
    plan = asked["replay"].plan
    assert (list(asked), evidence) == (["replay"], found)
    assert (plan.steps, plan.controls.float32, plan.controls.no_dropout) == (4, False, False)


@pytest.mark.parametrize(
    ("terms", "replay", "found"),
    [
        (Terms(), replayed(), []),
        (
            Terms(),
            together(replayed(shown.HALVED), shown.A_MEAN),
            [("data-differs", "undecided"), ("gradient-scale", "fault")],
        ),
        (Terms(), replayed(shown.HALVED), [("data-differs", "undecided")]),  # a sum needs that factor
        (Terms(), replayed(shown.OTHERWISE, likeness="unlike"), [("data-differs", "undecided")]),
        (Terms(), None, [("data-differs", "undecided")]),
        (Terms(is_default=False), replayed(), [("data-differs", "undecided")]),
    ],
)
def test_a_replay_decides_where_the_batches_can_not_be_joined(terms, replay, found):
    asked, evidence = inquire(OTHER_DRAW, terms, replay=replay)
    assert (list(asked), evidence) == (["recurs", "replay"], found)


def test_an_exact_fit_names_a_fault_even_where_a_draw_is_in_doubt():
    assert inquire(OTHER_DRAW, recurs=together(shown.UNEQUAL, facts(unmatched_draws=("train.py:7",))))[1] == [
        ("unequal-weighting", "fault")
    ]


@pytest.mark.parametrize(
    ("replay", "weight"),
    [
        (together(replayed(), steps(loss=1.0)), "note"),
        (together(replayed(lambda name, sketch: sketch * 2), steps(loss=1.0)), "fault"),
        # Where a collective feeds the loss, its size alone tells.
        (together(replayed(shown.OTHERWISE, loss=1.1), steps(loss=1.0, collectives=1)), "note"),
        (together(replayed(shown.OTHERWISE, loss=1.9), steps(loss=1.0, collectives=1)), "fault"),
        (None, "undecided"),
    ],
)
def test_a_loss_that_grows_with_the_joined_batch_is_a_fault_only_if_a_rank_s_is_smaller_than_alone(replay, weight):
    assert inquire(SUMMED, replay=replay)[1] == [("gradient-scale", weight)]


def test_it_is_one_if_the_script_itself_took_the_joined_batch():
    assert inquire(together(SUMMED, facts(ALONE, enlarged=0.0))) == ({}, [("gradient-scale", "fault")])


@pytest.mark.parametrize(
    ("redeal", "found"),
    [
        (HEALTHY, ("gradient-scale", "note")),
        (steps(loss=1.9), ("loss-differs", "fault")),
        (None, ("gradient-scale", "undecided")),
    ],
)
def test_a_smaller_loss_of_any_other_shape_is_a_fault_if_it_depends_on_the_deal(redeal, found):
    asked, evidence = inquire(SMALLER_LOSS, rounding=SMALLER_LOSS, redeal=redeal)
    assert (asked["redeal"].matching.deal, evidence) == ("redealt", [found])


@pytest.mark.parametrize(
    ("collectives", "found"), [(0, ("loss-differs", "fault")), (1, ("gradient-scale", "undecided"))]
)
def test_the_batch_size_does_not_excuse_a_loss_that_differs_on_a_ranks_batch_too(collectives, found):
    replay = together(replayed(shown.OTHERWISE, loss=2.0, likeness="loose"), steps(loss=1.5, collectives=collectives))
    assert inquire(SMALLER_LOSS, rounding=SMALLER_LOSS, replay=replay, redeal=HEALTHY)[1] == [found]


def test_without_a_redeal_a_sum_and_a_penalty_are_known_by_a_rest_that_stays():
    first = together(ENLARGED, times("gradient", 0.5), disturbed("gradient"), steps(loss=1.5))
    assert inquire(first, rounding=None, redeal=None)[1] == [("gradient-scale", "note")]


@pytest.mark.parametrize(("replaced", "found"), [(True, []), (False, [("loss-differs", "fault")])])
def test_another_loss_is_no_fault_if_the_ranks_make_data_that_a_replay_does_not(replaced, found):
    assert inquire(together(shown.NOISY, steps(loss=2.5)), replay=replayed(replaced=replaced))[1] == found


def decay(pace, on):
    return steps(on, lr=lambda rank, step: [0.1 - 0.001 * pace * step.step])


@pytest.mark.parametrize(("alone", "found"), [(1, []), (0.2, [("schedule-differs", "fault")])])
def test_a_schedule_that_counts_samples_is_held_against_a_process_that_is_given_nothing(alone, found):
    first = together(ENLARGED, decay(2, RANKS), decay(1, ALONE))
    asked, evidence = inquire(first, alone=together(decay(alone, ALONE), steps(ALONE, samples=12)))
    assert (asked["alone"].plan.controls.matched_samples, evidence) == (False, found)


def test_a_scheduler_that_is_stepped_more_often_does_not_count_samples():
    advances = steps(ALL, advances=lambda rank, step: step.step * (2 if rank < 2 else 1))
    first = together(ENLARGED, decay(2, RANKS), decay(1, ALONE), advances)
    assert inquire(first) == ({}, [("schedule-differs", "fault")])


def test_a_figure_that_no_two_runs_repeat_is_a_timing():
    asked, found = inquire(figure(0.5, 0.5, 0.6), steady=figure(None, None, 0.7))
    assert (list(asked), found) == (["steady"], [])


@pytest.mark.parametrize(
    ("shaken", "found"),
    [
        (figure(0.7, 0.9, 0.8), [("metric-not-reduced", "fault")]),
        (figure(0.5, 0.7, 0.6), []),  # no prediction feeds it
        (figure(0.8, 0.8, 0.8), []),  # only the size of the batches did
        (together(figure(0.7, 0.9, 0.8), steps(ALL, loss=3.0)), []),  # shaking reached the training
    ],
)
def test_a_figure_is_an_evaluation_s_if_it_follows_the_predictions(shaken, found):
    asked, evidence = inquire(figure(0.5, 0.7, 0.6), shaken=shaken)
    assert (list(asked), evidence) == (["steady", "shaken"], found)


@pytest.mark.parametrize(
    ("shaken", "found", "unproven"),
    [
        (figure(0.4, None, 0.5), [("metric-not-reduced", "fault")], set()),
        (figure(0.5, None, 0.5), [], set()),
        (figure(0.0, None, 0.0), [], {"x"}),
    ],
)
def test_a_figure_of_zero_proves_nothing_until_it_is_shaken(shaken, found, unproven):
    _, inquiry = inquiry_into(figure(0.0, None, 0.0), shaken=shaken, one_shard=figure(None, None, 0.4))
    assert [(one.cause, one.weight) for one in inquiry.conclusion().evidence] == found
    assert inquiry.table.figures.unproven == unproven


@pytest.mark.parametrize(("of_the_shard", "cause"), [(0.5, "metric-not-reduced"), (0.4, "metric-differs")])
def test_a_figure_is_held_against_rank_0s_shard(of_the_shard, cause):
    first = logs("val_loss", 0.5, None, 0.6, collectives=1)
    asked, found = inquire(first, one_shard=logs("val_loss", None, None, of_the_shard))
    assert (list(asked), found) == (["steady", "shaken", "one_shard"], [(cause, "fault")])
    assert asked["one_shard"].matching.evaluate_rank == 0


def test_an_evaluation_that_was_shortened_otherwise_is_run_whole():
    first = together(logs("val_loss", 0.5, 0.5, 0.6), epochs(at=[2], dropped=3, fingerprints=[[100]]))
    asked, found = inquire(first, whole_evaluation=logs("val_loss", 0.6, 0.6, 0.6))
    assert (asked["whole_evaluation"].plan.controls.whole_loaders, found) == (("validation",), [])


def test_only_a_long_epoch_without_a_fault_is_shortened():
    plans = [
        epoch_ends.next_plan(inquiry_into(one)[1])
        for one in (HEALTHY, together(LONG_EPOCH, shown.UNSYNCED), LONG_EPOCH)
    ]
    assert [plan and (plan.steps, plan.controls.short_epochs) for plan in plans] == [None, None, (9, True)]


def test_so_are_epochs_that_differ_in_length_between_the_ranks():
    uneven = together(LONG_EPOCH, steps(ALL, [3], epoch=1), epochs(length=lambda rank, _: 3 + rank))
    assert epoch_ends.next_plan(inquiry_into(uneven)[1]).controls.short_epochs
    assert epoch_ends.next_plan(inquiry_into(together(uneven, epochs(length=3)))[1]) is None


@pytest.mark.parametrize(("length", "steps_then"), [(100, 103), (1000, None)])
def test_a_script_that_breaks_on_short_epochs_gets_a_whole_one_if_that_is_cheap(length, steps_then):
    first = inquiry_into(together(LONG_EPOCH, epochs(length=length)))[1]
    crashed = Pair.healthy(logs("x", 1, 1, 1), epochs(at=[2], dropped=5)).sides()[0]
    evaluated = epoch_ends.next_plan(first, epoch_ends.next_plan(first), crashed)
    whole = epoch_ends.next_plan(first, evaluated, crashed)
    assert (evaluated.controls.whole_loaders, whole and whole.steps) == (("validation",), steps_then)


@pytest.mark.parametrize(("advances", "found"), [(0, [("schedule-differs", 100)]), (3, [])])
def test_short_epochs_show_a_schedule_s_gap_only_if_it_does_not_move_within_an_epoch(advances, found):
    first = inquiry_into(together(LONG_EPOCH, steps(ALL, advances=advances)))[1]
    ends = inquiry_into(together(epochs(dropped=98), steps(at=[2, 3], lr=[0.05])))[1]
    merged = epoch_ends.merged(first.conclusion(), ends.conclusion(), other_arguments=False)
    assert [(one.cause, one.step) for one in merged.evidence] == found


def test_after_a_crash_the_controls_that_took_effect_are_dropped_one_by_one():
    crashed = Pair.healthy(facts(controls=(Applied.NO_DROPOUT, Applied.NO_AUTOCAST))).sides()[0]
    second = fallbacks.without_a_control(PLAN, crashed)
    third = fallbacks.without_a_control(second, crashed)
    assert (second, third) == (PLAN.controlling(float32=False), PLAN.controlling(float32=False, no_dropout=False))
    assert fallbacks.without_a_control(third, crashed) is None
    assert fallbacks.before_the_crash(third, crashed) == replace(third, steps=3)


@pytest.mark.parametrize(("batches", "dropped", "better"), [(1, 7, None), (3, 9, None), (3, 8, 3), (10, 8, 8)])
def test_short_epochs_are_fitted_to_the_accumulation(batches, dropped, better):
    pair = Pair.healthy(epochs(length=10, dropped=dropped), steps(ALL, fetched=list(range(12 * batches))))
    assert fallbacks.better_accumulation(pair.sides()[0], 1) == better
