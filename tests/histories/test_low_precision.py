"""Parity's default limit where a training computes in less than float32."""

import subprocess
import sys
from dataclasses import replace

import gpu_kit
import numpy as np
import pytest

from instep.gates import full_runs
from instep.gates.full_options import FullOptions
from instep.gates.histories import collect
from instep.gates.judge import judge
from instep.gates.limits import Tolerance
from instep.gates.parity import check_parity
from instep.histories.frame import series_of, tidy
from instep.histories.tracks import Counterpart, tracks_of
from instep.launch.engines.local import LocalEngine
from instep.launch.pairs import train_reference
from instep.launch.training import Runner
from instep.records.setups import Setup
from instep.records.store import CaseFolder

FLAGS = """
import torch
from instep.probe.torch import tf32
def show():
    print(tf32.is_on(convolutions=False), tf32.is_on(convolutions=True))
show()
torch.set_float32_matmul_precision("high")
show()
tf32.turn_off()
show()
torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
show()
"""


def parity(gap, first, precisions, tolerance=None):
    steps = np.arange(100)
    ours, theirs = (
        tracks_of([tidy([series_of("loss", steps, 1 + each * (steps >= first))], "run")]) for each in (gap, 0)
    )
    sides = {"reference": Counterpart("reference", theirs, ours)}
    return check_parity({"loss": tolerance or Tolerance()}, sides, precisions=precisions).verdict


@pytest.mark.parametrize(
    ("gap", "first", "precisions", "verdict"),
    [
        (2e-3, 0, [], "fail"),
        (2e-3, 0, ["TF32"], "pass"),
        (2e-2, 0, ["TF32"], "fail"),
        (2e-2, 0, ["TF32", "bfloat16"], "pass"),
        (2e-1, 5, ["bfloat16"], "fail"),
        (2e-1, 60, ["bfloat16"], "inconclusive"),
        (2e-1, 60, [], "fail"),
    ],
)
def test_the_default_follows_the_coarsest_precision(gap, first, precisions, verdict):
    assert parity(gap, first, precisions) == verdict


def test_a_limit_that_was_given_stays():
    assert parity(2e-3, 60, ["bfloat16"], Tolerance(rtol=1e-4)) == "fail"


@pytest.mark.slow
def test_tf32_is_seen_by_either_set_of_flags():
    printed = subprocess.check_output([sys.executable, "-c", FLAGS], text=True)
    assert printed.splitlines() == ["False True", "True True", "False False", "True True"]


@pytest.mark.slow
@pytest.mark.parametrize(("switches", "verdict"), [((), "pass"), (("--times-world",), "fail")])
def test_autocast_passes_by_default_and_hides_no_doubled_gradient(tmp_path, switches, verdict):
    candidate = Setup(script=gpu_kit.SCRIPT, args=("--autocast", *switches), cwd=tmp_path, ranks=2)
    with LocalEngine().provision(2, cpu=True) as allocation:
        runner = Runner(allocation, CaseFolder(tmp_path / "case"))
        ours = runner.train("candidate", candidate)
        theirs = train_reference(runner, replace(candidate, ranks=1), ours)

    def judged(tolerance):
        runs = full_runs.FullRuns.of(FullOptions(folder=tmp_path, parity={"loss": tolerance}), ours, theirs)
        return judge(collect(runs, runner.folder), "parity")

    result = judged(Tolerance())
    assert result.verdict == verdict and "computes in bfloat16" in " ".join(result.details), result
    assert judged(Tolerance(atol=1e-6, rtol=1e-4)).verdict == "fail"
