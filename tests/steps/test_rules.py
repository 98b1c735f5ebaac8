import math
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
from steps import examples as shown
from steps.examples import EXAMPLES
from steps.made_up import ALL, ALONE, Pair, disturbed, facts, logs, steps, times, together

from instep.errors import InputError
from instep.records.results import Verdict
from instep.render.words import describe
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.evidence import Reading, Rule, at
from instep.stepcheck.rules.registry import RULES, causes, check_allowed

DOCS = Path(__file__).parents[2] / "docs"
each_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.kind.__name__)


def reported(diagnosis):
    return [*diagnosis.faults, *diagnosis.undecided, *diagnosis.notes]


def test_every_rule_has_an_example_of_each_kind_of_its_evidence():
    assert all(rule.evidence for rule in RULES)
    assert {kind for rule in RULES for kind in rule.evidence} == {example.kind for example in EXAMPLES}


def test_the_manual_explains_every_cause():
    page = (DOCS / "causes.md").read_text()
    assert [cause for cause in causes() if f"`{cause}`" not in page] == []


def test_a_healthy_pair_shows_nothing():
    diagnosis = Pair.healthy().diagnosis(strict=True)
    assert (diagnosis.verdict, reported(diagnosis)) == (Verdict.PASS, [])


@each_example
def test_a_rule_fires(example):
    diagnosis = Pair.healthy(example.shows).diagnosis()
    assert [(type(one), one.step) for one in reported(diagnosis)][:1] == [(example.kind, example.step)]
    assert diagnosis.verdict == {"fault": "fail", "note": "pass", "undecided": "inconclusive"}[example.kind.weight]


@each_example
def test_a_rule_is_silent_on_the_healthy_neighbour(example):
    pair = Pair.healthy(example.neighbour)
    assert example.kind not in [type(one) for rule in RULES for one in rule.find(pair.table())]
    assert pair.diagnosis().verdict == Verdict.PASS


@pytest.mark.parametrize(
    ("changes", "faults", "notes"),
    [
        # One fault in the gradient takes other shapes at later steps.
        ([times("gradient", 2, at=[0]), disturbed("gradient", at=[1])], ["gradient-scale"], []),
        ([disturbed("gradient", at=[0]), times("gradient", 2, at=[1])], ["gradient-differs"], []),
        # A missing reduction hides a shapeless gap, and no factor.
        ([disturbed("gradient", on=[0], at=[0]), disturbed("gradient", at=[1])], ["gradients-not-synced"], []),
        ([shown.UNSYNCED, times("gradient", 0.5)], ["gradients-not-synced", "gradient-scale"], []),
        ([shown.UNSYNCED, times("gradient", 0.5), shown.KERAS], ["gradients-not-synced"], []),
        # Without DDP, ranks that begin apart have other gradients anyway.
        ([shown.APART, shown.UNSYNCED], ["ranks-start-apart", "gradients-not-synced"], []),
        ([shown.APART, shown.UNSYNCED, facts(ddp=False)], ["ranks-start-apart"], []),
        ([shown.APART, times("update", 1.5, on=[1])], ["ranks-start-apart"], []),
        # Nothing is held against a reference that has other weights, or another state in its optimizer.
        ([shown.OTHER_START, shown.NOISY, logs("val_loss", 0.5, 0.5, 0.6)], ["start-differs"], []),
        ([times("gradient", 2, at=[0]), times("update", 3, at=[2])], ["gradient-scale"], []),
        ([shown.DECAYS, times("update", 3, at=[2])], ["schedule-differs"], []),
        ([shown.SAME_BATCHES, shown.HALF_AN_EPOCH], ["not-sharded"], []),
        ([shown.HALF_AN_EPOCH, shown.DECAYS], ["samples-missing"], ["schedule-differs"]),
        ([shown.HALF_AN_EPOCH, shown.RUNNING_LOSS], ["samples-missing"], ["metric-not-reduced"]),
        ([shown.HALF_AN_EPOCH, shown.RUNNING_LOSS, shown.KERAS], ["samples-missing"], []),
        ([shown.RUNNING_LOSS, logs("val_loss", 0.5, 0.7, 0.6)], ["metric-not-reduced"], []),
        # A NaN is the candidate's fault, even if the reference has one earlier.
        ([steps(ALONE, [1], loss=math.nan), steps([1], [2], loss=math.nan)], ["not-finite"], []),
        # Faults that have nothing to do with each other are all reported, the earliest first.
        (
            [times("gradient", 2, at=[2]), shown.DECAYS, steps([1], [3], loss=math.inf)],
            ["schedule-differs", "gradient-scale", "not-finite"],
            [],
        ),
    ],
)
def test_a_cause_wins_over_its_symptoms(changes, faults, notes):
    diagnosis = Pair.healthy(*changes).diagnosis()
    assert [[one.cause for one in found] for found in (diagnosis.faults, diagnosis.notes)] == [faults, notes]


def test_allowing_a_cause_does_not_excuse_its_symptom():
    diagnosis = Pair.healthy(shown.HALF_AN_EPOCH, shown.DECAYS).diagnosis(allow=["samples-missing"])
    assert [one.cause for one in diagnosis.faults] == ["schedule-differs"]


def test_an_allowed_figure_still_comes_before_a_running_one():
    pair = Pair.healthy(shown.RUNNING_LOSS, logs("val_loss", 0.5, 0.5, 0.6))
    assert [one.metric for one in pair.diagnosis(allow=["metric-differs"]).notes] == ["val_loss", "loss"]


def test_allowing_another_start_is_no_pass():
    diagnosis = Pair.healthy(shown.OTHER_START).diagnosis(allow=["start-differs"])
    assert [one.reason for one in diagnosis.undecided] == ["weights-parted"]


def test_strict_makes_a_fault_of_a_note_unless_it_is_allowed():
    pair = Pair.healthy(shown.BATCHNORM)
    assert pair.diagnosis(strict=True).verdict == Verdict.FAIL
    assert pair.diagnosis(strict=True, allow=["batchnorm-per-rank"]).verdict == Verdict.PASS


@pytest.mark.parametrize(
    ("first", "second", "faults"),
    [
        (disturbed("gradient", at=[1]), disturbed("gradient", at=[1]), ["gradient-differs"]),
        (disturbed("gradient", at=[1]), disturbed("gradient", at=[2]), []),
        (disturbed("gradient", at=[1]), disturbed("gradient", 1e-3, at=[1]), []),
        (disturbed("update", at=[1]), disturbed("update", at=[1]), ["update-differs"]),
        (disturbed("update", at=[1]), disturbed("update", at=[2]), []),
        (disturbed("gradient", at=[1]), disturbed("update", at=[2]), ["update-differs"]),  # the first couldn't look
        (times("gradient", 1.1, at=[1]), together(), ["gradient-scale"]),  # rounding makes no exact factor
    ],
)
def test_a_gap_without_a_shape_counts_only_if_it_recurs(first, second, faults):
    earlier = apply_rules(Pair.healthy(first).table())
    found = apply_rules(Pair.healthy(second).table(earlier.table), earlier).evidence
    assert [one.cause for one in found] == faults


@dataclass(kw_only=True)
class Reversed(Reading):
    """The gradient points the other way."""

    cause = "gradient-reversed"
    stage = "gradient"
    explains = ("same-randomness",)


def find_reversed(table):
    for row in table.rows:
        if row.factor and math.isclose(row.factor.value, -1):
            yield Reversed(**at(row, row.factor.gap))


@pytest.fixture
def toys(tmp_path):
    """Registers the file that the manual shows, and a reading of a gap."""
    file = tmp_path / "loss_too_large.py"
    file.write_text((DOCS / "architecture.md").read_text().partition("```python\n")[2].partition("```")[0])
    RULES[:0] = [runpy.run_path(str(file))["RULE"], Rule(find_reversed, (Reversed,))]
    yield
    del RULES[:2]


def test_a_cause_is_unknown_until_it_is_registered():
    with pytest.raises(InputError, match="no cause named 'loss-too-large'"):
        check_allowed(["loss-too-large"])


def test_a_registered_cause_is_found_worded_and_can_be_allowed(toys):
    pair = Pair.healthy(steps(ALL, [2, 3], loss=1234.5))
    result = pair.result()
    assert result.verdict == Verdict.FAIL
    assert [describe(finding) for finding in result.findings] == [
        [
            "Step 2, loss: the loss is above a thousand (loss-too-large).",
            "Worst loss: 1234.5.",
            "Scale the targets, or lower the rate.",
        ]
    ]
    check_allowed(["loss-too-large"])
    assert pair.result(allow=["loss-too-large"]).verdict == Verdict.PASS
    assert Pair.healthy().result().verdict == Verdict.PASS


def test_a_registered_reading_of_a_gap_wins_over_those_after_it_and_hides_its_symptoms(toys):
    [finding] = Pair.healthy(times("gradient", -1, on=ALONE), steps(noise=[7])).result().findings
    assert describe(finding) == [
        "Step 0, gradient: the gradient points the other way (gradient-reversed).",
        "Tensor: head; observed: 2; limit: 0.000101401; tensors: 2 of 2.",
    ]
