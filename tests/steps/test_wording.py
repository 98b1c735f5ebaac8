from dataclasses import replace
from pathlib import Path

import pytest
from steps import examples as shown
from steps.examples import EXAMPLES
from steps.made_up import (
    ALL,
    ALONE,
    CANDIDATE,
    Pair,
    disturbed,
    epochs,
    facts,
    headers,
    logs,
    replayed,
    steps,
    times,
    traces,
)

from instep.records.folders import TrainingFolder
from instep.records.setups import Devices, Training
from instep.render.steps.result import as_result
from instep.stepcheck import obstacles

CPU = Devices("cpu", "gloo", ("Xeon",))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.kind.__name__)
def test_evidence_is_worded_with_its_numbers_and_a_hint(example):
    finding = Pair.healthy(example.shows).result().findings[0]
    assert finding.message == example.message
    assert finding.hint.endswith(".")


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ([headers(backend="")], "never joins a process group"),
        ([facts(ddp_called=False)], "not model.module(x)"),
        ([], "outside no_sync()"),
        ([facts(ddp=False)], "Nothing reduces the gradients"),
        ([times("gradient", 0, on=ALL, names=["body"])], "Those tensors are outside the reduction"),
        ([times("gradient", 0, on=ALL, names=["body"]), facts(nested_backward=True)], "use_reentrant=False"),
        ([shown.KERAS], "Let the optimizer reduce the gradients"),
    ],
)
def test_the_advice_on_a_missing_reduction_follows_the_evidence(changes, advice):
    assert advice in Pair.healthy(shown.UNSYNCED, *changes).result().findings[0].hint


def test_a_fault_of_keras_is_said_to_be_one():
    changes = [shown.KERAS, shown.clipped(0.7, 0.7), facts(clips=True)]
    assert "fault of Keras 3" in Pair.healthy(*changes).result().findings[0].message
    assert "Keras" not in Pair.healthy(*changes, headers(framework="tf_keras")).result().findings[0].message


def test_a_pass_says_what_it_covered_and_controlled():
    pair = Pair.healthy(logs("val_loss", 0.6, 0.6, 0.6), epochs(length=2, dropped=8), facts(clips=True))
    result = as_result(pair.diagnosis(), CPU)
    assert [result.summary, *result.details] == [
        "train.py: 2 ranks against 1 process",
        "Covered: 4 steps, 2 tensors, 2 epochs, evaluation, logged val_loss.",
        "An error of 1e-4 in a typical tensor's gradient would have shown. The largest gap was 0.",
        "Not checked: clipping, which never engaged; trained weights; checkpoints.",
        "Controls: reference batch 24 = 2 x 12; epochs shortened from 10 to 2 batches.",
        "Ran on CPU processes with gloo (Xeon).",
    ]
    assert result.unchecked == ["clipping, which never engaged", "trained weights", "checkpoints"]
    assert (result.gaps.tensors, result.gaps.ratios) == (["body", "head"], [[0] * 4] * 2)


@pytest.mark.parametrize(
    ("changes", "matched"),
    [
        ([times("gradient", 2)], "initial weights, samples, loss"),
        ([times("gradient", 2), steps(loss=4.0)], "initial weights, samples"),
        ([times("update", 2, at=[3])], "all of steps 0 to 2, samples, loss, gradients, learning rates"),
    ],
)
def test_a_failure_says_what_matched_before_it(changes, matched):
    assert Pair.healthy(*changes).result().details[0] == f"Matched until then: {matched}."


def test_the_reference_s_own_arguments_are_shown_without_their_secrets():
    diagnosis = Pair.healthy().diagnosis()
    other = replace(diagnosis, reference=replace(diagnosis.reference, args=("--lr", "0.1", "--api-key", "hunter22")))
    assert "The reference's arguments: --lr 0.1 --api-key '***'" in as_result(other).details


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ([times("gradient", 2), steps(loss=4.0)], "DDP averages"),
        ([times("gradient", 0.5), steps(collectives=1)], "torch.distributed.nn"),
        ([times("gradient", 1 / 3), steps(ALL, backwards=3)], "accumulation count once"),
        ([times("gradient", 1.3, names=["head"])], "only those tensors"),
        ([disturbed("gradient", on=ALONE), steps(loss=2.5), replayed()], "which samples share a rank"),
        (
            [disturbed("gradient", on=ALONE), steps(loss=2.5), replayed(shown.OTHERWISE)],
            "the number of ranks",
        ),
    ],
)
def test_the_advice_on_a_gap_follows_the_evidence(changes, advice):
    assert advice in Pair.healthy(*changes).result().findings[0].hint


def test_the_summary_names_the_reference():
    diagnosis = Pair.healthy().diagnosis()
    other = replace(diagnosis, reference=replace(diagnosis.reference, script=Path("/old.py")))
    assert as_result(other).summary == "train.py: 2 ranks against old.py on 1 process"
    assert as_result(replace(diagnosis, reference=None)).summary == "train.py: 2 ranks against the baseline"


def trained(ranks, folder, status="finished"):
    training = Training(setup=CANDIDATE, files=TrainingFolder(folder), given=CPU, status=status, seconds=1)
    training.traces = ranks
    return training


@pytest.mark.parametrize(
    ("change", "ranks", "verdict", "message"),
    [
        (facts(unsupported=("LBFGS",)), 2, "inconclusive", "The step check can't vouch for LBFGS."),
        (facts(missing_patches=("Optimizer.step",)), 2, "inconclusive", "The step check can't watch Optimizer.step,"),
        (facts(), 0, "inconclusive", "No PyTorch or Keras training was seen"),
        (facts(), 1, "inconclusive", "Only 1 of 2 ranks trained."),
        (traces([1], steps=[]), 2, "fail", "The ranks made different numbers of steps: rank 0 made 4, rank 1 made 0."),
    ],
)
def test_a_candidate_that_can_not_be_compared(change, ranks, verdict, message, tmp_path):
    result = as_result(obstacles.of_candidate(trained(Pair.healthy(change).ranks[:ranks], tmp_path)))
    assert result.verdict == verdict
    assert result.findings[0].message.startswith(message)


def test_a_candidate_is_compared_unless_it_broke(tmp_path):
    ranks = Pair.healthy().ranks
    assert obstacles.of_candidate(trained(ranks, tmp_path)) is None
    assert as_result(obstacles.of_candidate(trained(ranks, tmp_path, "crashed"))).verdict == "error"


@pytest.mark.parametrize(
    ("ending", "too_big"),
    [
        ({"killed": True}, True),
        ({"log": "torch.OutOfMemoryError: CUDA out of memory."}, True),
        ({"log": "KeyError: 'label'", "message": "Reworded: memory runs out."}, False),
    ],
)
def test_a_side_that_ran_out_of_memory_gets_advice(ending, too_big, tmp_path):
    result = as_result(obstacles.of_any_side("reference", replace(trained([], tmp_path, "crashed"), **ending)))
    assert (result.verdict, "doesn't fit" in result.details[0]) == ("error", too_big)
    result = as_result(obstacles.of_candidate(replace(trained([], tmp_path, "crashed"), **ending)))
    assert ("second copy of the trained weights" in result.details[0]) == too_big


@pytest.mark.parametrize(("file", "causes"), [("keras/src/trainer.py", ["keras-crash"]), ("train.py", [])])
def test_a_known_crash_is_put_on_keras_only_if_it_went_through_keras(file, causes, tmp_path):
    training = trained(Pair.healthy(shown.KERAS).ranks, tmp_path, "crashed")
    training.log = f'File "/site/{file}"\nValueError: Attempt to convert a value (PerReplica:{{'
    assert [finding.cause for finding in as_result(obstacles.of_candidate(training)).findings] == causes
