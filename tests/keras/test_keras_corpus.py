import pytest
from corpus.keras_cases import CASES


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.id, marks=pytest.mark.slow if case.always else pytest.mark.exhaustive)
        for case in CASES
    ],
)
def test_a_fault_is_named_and_a_healthy_script_passes(case, tmp_path):
    result = case.run(tmp_path)
    assert not case.mistakes(result), result["printed"]
