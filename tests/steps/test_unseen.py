"""Scripts that were not written with the check: those of ../shared, read in place, and generated ones."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from corpus.cases import Case
from corpus.generated import FAULTS, generated

SHARED = Path(__file__).parents[3] / "shared" / "scripts"


@dataclass(frozen=True)
class Shared(Case):
    def words(self, folder):
        script, *args = self.command.split()
        return [SHARED / script, *args]


def fails(command, *fault):
    return Shared(command, "fail", (fault,))


CASES = [
    *(Shared(f"healthy/{script.name}") for script in sorted(SHARED.glob("healthy/*.py"))),
    Shared("healthy/optimizer_reduces.py --future"),
    Shared("either/deep_vision.py --bf16"),
    fails("either/deep_vision.py --bf16 --bug bf16sum", "gradient-differs", "gradient", 0),
    fails("faulty/accuracy_of_zero.py", "metric-not-reduced", "metric", 7),
    fails("faulty/average_on_rank_zero.py", "update-differs", "update", 7),
    fails("faulty/hand_updated_model.py", "update-differs", "update", 1),
    fails("faulty/metric_names.py", "metric-not-reduced", "metric", 7),
    fails("faulty/stops_early.py", "samples-missing", "data", 1),
]


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared scripts")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.command)
def test_a_shared_script_gets_its_verdict(case, tmp_path):
    result = case.run(tmp_path)
    assert case.mistakes(result) == [], result["printed"]


@pytest.mark.parametrize("faulty", [False, True])
def test_every_seed_gives_a_script_and_the_same_one_again(faulty):
    cases = [generated(seed, faulty=faulty) for seed in range(300)]
    assert cases == [generated(seed, faulty=faulty) for seed in range(300)]
    assert all(compile(case.source, case.command, "exec") for case in cases)
    assert not faulty or {case.command.split()[1] for case in cases} == set(FAULTS)


def seeds(mark, healthy, faulty):
    cases = [*map(generated, healthy), *(generated(seed, faulty=True) for seed in faulty)]
    return [pytest.param(case, id=case.command, marks=mark) for case in cases]


@pytest.mark.parametrize(
    "case", [*seeds(pytest.mark.slow, (0, 4, 35), (0, 1)), *seeds(pytest.mark.exhaustive, (85, 87, 107, 111), (125,))]
)
def test_a_generated_script_gets_its_verdict(case, tmp_path):
    result = case.run(tmp_path)
    assert case.mistakes(result) == [], result["printed"]
