import pytest
from corpus import cases, keras_cases, parallel_cases, sharded_cases

from instep.stepcheck.rules.registry import causes

CASES = [*cases.CASES, *parallel_cases.CASES, *sharded_cases.CASES]


def causes_of(case):
    return {fault[0] for fault in case.faults} | set(case.notes)


def tiered():
    """CI runs the first case of each cause, and one of each library."""
    seen = set()
    for case in CASES:
        in_ci = case.always or causes_of(case) - seen
        seen |= causes_of(case)
        yield pytest.param(case, id=case.id, marks=pytest.mark.slow if in_ci else pytest.mark.exhaustive)


def test_the_corpus_has_every_cause():
    assert set(causes()) <= set().union(*map(causes_of, [*CASES, *keras_cases.CASES]))


@pytest.mark.parametrize("case", list(tiered()))
def test_a_script_gets_its_verdict_cause_stage_and_first_step(case, tmp_path):
    result = case.run(tmp_path)
    assert case.mistakes(result) == [], result["printed"]
