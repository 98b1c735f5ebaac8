"""Made-up traces against a stored one."""

import re

import pytest
from steps import examples as shown
from steps.examples import EXAMPLES
from steps.made_up import ALL, ALONE, CANDIDATE, Pair, disturbed, facts, logs, steps, times

from instep.render.steps.result import as_result
from instep.render.terminal import explain
from instep.stepcheck.changes import as_changes, is_change
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.diagnosis import diagnose
from instep.stepcheck.rules.replay import OfAReplay

WITHOUT_A_REPLAY = [example for example in EXAMPLES if not issubclass(example.kind, OfAReplay)]
OF_DISTRIBUTION = re.compile(r"reference|candidate|DDP|reduc|shard|one process|number of ranks|rank count|share a rank")


def against_stored(*changes, allow=()):
    comparison = as_changes(apply_rules(Pair.healthy(*changes).table()))
    return diagnose(CANDIDATE, None, comparison, strict=False, allow=allow)


@pytest.mark.parametrize("example", WITHOUT_A_REPLAY, ids=lambda example: example.kind.__name__)
def test_a_gap_is_a_change_and_nothing_speaks_of_a_reference(example):
    diagnosis = against_stored(example.shows)
    result = as_result(diagnosis)
    assert "reference" not in "\n".join([result.summary, *explain(result)])
    for found, finding in zip(
        (*diagnosis.faults, *diagnosis.undecided, *diagnosis.notes), result.findings, strict=True
    ):
        assert finding.message.splitlines()[0].endswith(" changed since the baseline.") == is_change(found)
        if is_change(found):
            assert not OF_DISTRIBUTION.search(f"{finding.message} {finding.hint}")


def test_another_loss_is_told_line_by_line():
    result = as_result(against_stored(disturbed("gradient", on=ALONE), steps(loss=2.5)), stored="commit abc1234")
    assert [result.summary, *explain(result)] == [
        "train.py: 2 ranks against commit abc1234",
        "Step 0, loss: the loss has changed since commit abc1234 (loss-differs).",
        "  From the same weights and samples it is 2.5, and was 2.",
        "  The gradient differs in 2 of 2 tensors. First: head, gap 1e-1; rounding explains up to 1e-4.",
        "  Look for a change in the forward pass, or the loss.",
        "Matched until then: initial weights, samples.",
    ]


def test_what_the_ranks_show_by_themselves_is_still_a_fault_of_distribution():
    assert as_result(against_stored(shown.UNSYNCED)).findings == Pair.healthy(shown.UNSYNCED).result().findings


@pytest.mark.parametrize(
    ("change", "beside_a_reference", "cause"),
    [
        (shown.clipped(0.7, 0.7), "clipped-per-rank", "gradient-differs"),
        (logs("val_loss", 0.5, 0.7, 0.6), "metric-not-reduced", "metric-differs"),
    ],
)
def test_a_cause_that_would_blame_the_ranks_is_renamed_and_allowed_by_that_name(change, beside_a_reference, cause):
    assert [found.cause for found in Pair.healthy(change).diagnosis().faults] == [beside_a_reference]
    assert [found.cause for found in against_stored(change).faults] == [cause]
    assert against_stored(change, allow=[cause]).verdict == "pass"


def test_a_pass_names_no_reference_either():
    changes = times("gradient", 2), facts(on=ALL, exported=True, batchnorm=True)
    result = as_result(against_stored(*changes, allow=["gradient-scale"]))
    assert "updates against the stored trace's" in result.unchecked
    assert "reference" not in " ".join(result.details)
