import pytest
from corpus import keras_cases
from corpus.cases import CASES
from corpus.warm import warm_allocation

from instep.checks.causes import CAUSES
from instep.engines.local import LocalEngine

IN_CI_THOUGH_COLD = (
    "with_accelerate.py sharded-twice x2",
    "spawned.py x2",
    "with_lightning.py local x2",
    "with_accelerate.py x2",
    "with_trainer.py lora x2",
)


def causes_of(case):
    return {fault[0] for fault in case.faults} | set(case.notes)


def tiered():
    """By default, the first quick case of each cause. In CI, every quick case and one of each library."""
    seen = set()
    for case in CASES:
        if case.cold:
            marks = [pytest.mark.slow if case.id in IN_CI_THOUGH_COLD else pytest.mark.exhaustive]
        else:
            marks = [] if causes_of(case) - seen else [pytest.mark.slow]
            seen |= causes_of(case)
        yield pytest.param(case, id=case.id, marks=marks)


@pytest.fixture(scope="module")
def warm():
    with warm_allocation() as allocation:
        yield allocation


def test_the_corpus_has_every_cause():
    assert set(CAUSES) <= set().union(*map(causes_of, [*CASES, *keras_cases.CASES]))


@pytest.mark.filterwarnings("error::RuntimeWarning")  # NumPy's would stand above the report
@pytest.mark.parametrize("case", list(tiered()))
def test_a_script_gets_its_verdict_cause_stage_and_first_step(case, warm, tmp_path):
    with LocalEngine().provision(4, cpu=True) as cold:
        result = case.run(cold if case.cold else warm, tmp_path)
    assert case.mistakes(result) == [], result
