"""The range of versions, and what a training outside it is told."""

import tomllib
from pathlib import Path

import pytest
from corpus import cases, parallel_cases
from image_kit import oldest_python
from packaging.requirements import Requirement

from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.setups import Setup
from instep.records.store import CaseFolder
from instep.records.versions import SUPPORTED, outside_the_range

OLD_KERAS = """
__version__ = "3.1.0"
class optimizers:
    class Optimizer: pass
"""
# One for each kind of experiment and of launch.
ON_THE_OLDEST = [
    "classifier.py --model convnet --with channels-last x2",
    "classifier.py --model dropout x2",
    "classifier.py --fault bypass x2",
    "classifier.py --fault one-percent x2",
    "classifier.py --fault no-set-epoch x2",
    "spawned.py x2",
    "parallel/odd_layouts.py x2",
]


def train(folder, code):
    (folder / "train.py").write_text(code)
    with LocalEngine().provision(1, cpu=True) as allocation:
        setup = Setup(script=folder / "train.py", cwd=folder, ranks=1)
        return Runner(allocation, CaseFolder(folder / "case")).train("candidate", setup)


def test_the_extras_leave_every_supported_version_alone():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = [Requirement(line) for name in ("torch", "keras") for line in project["optional-dependencies"][name]]
    floors = {each.name: str(each.specifier) for each in extras if each.name in SUPPORTED}
    assert floors == {name: f">={oldest}" for name, (oldest, _) in SUPPORTED.items()}


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("2.3.1", "too old"),
        ("2.4.0a0+nv24.05", ""),
        ("2.10.0+cpu", ""),
        ("2.14.9", ""),
        ("3.0.0.dev1", "newer"),
        ("", ""),
    ],
)
def test_a_version_outside_the_range_gets_a_message(version, words):
    messages = outside_the_range({"torch": version, "numpy": "0.1"})
    assert [words in message for message in messages] == [True] * bool(words)


def test_a_torch_that_is_too_old_is_refused_without_a_traceback(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.2.2'")
    training = train(tmp_path, "import torch")
    assert "torch 2.2.2 is too old: instep supports 2.4 to" in training.message and "Traceback" not in training.log


def test_a_keras_that_is_too_old_is_refused_only_once_it_is_to_train(tmp_path):
    (tmp_path / "keras.py").write_text(OLD_KERAS)
    assert train(tmp_path, "import keras").ok
    assert "keras 3.1.0 is too old" in train(tmp_path, "import keras; keras.optimizers.Optimizer()").message


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_THE_OLDEST)
def test_the_corpus_on_the_oldest_torch_and_python(name, tmp_path):
    (case,) = (case for case in (*cases.CASES, *parallel_cases.CASES) if case.id == name)
    result = case.run(tmp_path, oldest_python())
    assert case.mistakes(result) == [], result["printed"]


AVERAGES = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
value = torch.tensor([2.0 * dist.get_rank()])
dist.all_reduce(value, dist.ReduceOp.AVG)
print(value.item())
dist.barrier()
"""


@pytest.mark.slow
def test_a_script_for_nccl_can_average_on_an_old_gloo(tmp_path):
    (tmp_path / "train.py").write_text(AVERAGES)
    with LocalEngine().provision(2, cpu=True) as allocation:
        setup = Setup(script=tmp_path / "train.py", cwd=tmp_path, ranks=2, python=str(oldest_python()))
        training = Runner(allocation, CaseFolder(tmp_path / "case")).train("candidate", setup)
    assert "1.0" in training.files.log(0).read_text().splitlines()
