import subprocess
import sys
from dataclasses import replace

import pytest

from instep.cli import main
from instep.errors import MachineError
from instep.launch.preflight import judge
from instep.launch.software import framework_of
from instep.records.messages import Collectives, Proof
from instep.records.setups import Setup


def proofs(versions=None, **changes):
    right = Collectives(over="gloo", sum=2, mean=0.5, gather=[0, 1])
    return {0: Proof("a", {"torch": "2"}, right), 1: Proof("b", versions or {"torch": "2"}, replace(right, **changes))}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sum": 1}, "rank 1 .b., a sum of ones over gloo gave 1, not 2"),
        ({"mean": float("nan")}, "the mean of the ranks over gloo gave nan, not 0.5"),
        ({"gather": [1, 0]}, r"gave \[1, 0\], not \[0, 1\]"),
    ],
)
def test_a_wrong_collective_is_named(changes, words):
    with pytest.raises(MachineError, match=words):
        judge(proofs(**changes), 2)


def test_a_rank_without_an_answer_fails_and_differing_versions_show():
    with pytest.raises(MachineError, match="Rank 2 left no answer"):
        judge(proofs(), 3)
    assert "Versions differ. On b: torch 3" in judge(proofs(versions={"torch": "3"}), 2)


def test_doctor_proves_the_collectives_on_real_ranks(capsys, instep_home):
    assert main(["doctor", "--cpu", "--ranks", "3", "--framework", "torch"]) == 0
    output = capsys.readouterr().out
    assert "Collectives over gloo: a sum of ones is 3, the mean of the ranks is 1, a gather comes in" in output
    assert "3 ranks on CPU processes" in output and ", torch 2." in output
    assert not list(instep_home.rglob("*.log"))


@pytest.mark.exhaustive
def test_doctor_proves_tensorflows_collectives(capsys):
    assert main(["doctor", "--cpu", "--framework", "tensorflow"]) == 0
    assert "Collectives over MirroredStrategy: a sum of ones is 2" in capsys.readouterr().out


def test_doctor_does_not_pass_an_interpreter_without_a_framework(tmp_path, capsys):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    assert main(["doctor", "--cpu", "--python", str(tmp_path / "bare/bin/python")]) == 3
    assert "neither torch nor TensorFlow" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["--python", "/no/python"], ["--ranks", "0"], ["no-such-suite.yaml"]])
def test_doctor_refuses_wrong_usage(arguments, capsys):
    assert main(["doctor", *arguments]) == 2
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "framework"),
    [
        ("import numpy as np, tensorflow as tf", "tensorflow"),
        ("\ufefffrom keras import layers\r\n", "tensorflow"),
        ("import os, torch\nimport tensorflow", "torch"),
        ("os.environ['KERAS_BACKEND'] = 'torch'\nimport keras", "torch"),
        ("# import keras", "torch"),
    ],
)
def test_the_scripts_own_framework_is_the_one_proved(tmp_path, text, framework):
    (tmp_path / "train.py").write_text(text)
    assert framework_of(Setup(script=tmp_path / "train.py", cwd=tmp_path, ranks=2)) == framework
