from pathlib import Path

import pytest

from instep.engines.local import LocalEngine
from instep.procedures.restarts import check_reload, check_resume
from instep.procedures.training import Bench
from instep.render.terminal import as_text
from instep.results import Result
from instep.setups import Setup
from instep.store import CaseFolder

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def run(tmp_path):
    def run(check, words, script="resumable.py", ranks=2, **options):
        (cwd := tmp_path / f"project-{check.__name__}").mkdir()
        setup = Setup(
            script=Path(__file__).with_name(script), args=tuple(words.split()), cwd=cwd, ranks=ranks, timeout=300
        )
        with LocalEngine().provision(ranks, cpu=True) as allocation:
            result = check(Bench(allocation, CaseFolder(tmp_path / "case")), setup, **options)
        print(as_text(Result(checks=[result])))
        assert not list(cwd.iterdir())
        return " ".join([result.verdict, *(finding.cause for finding in result.findings)])

    return run


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        pytest.param("", "pass random-state", marks=slow),
        pytest.param("no-optimizer no-position", "fail optimizer-state sampler-state", marks=slow),
        pytest.param("augment", "pass random-state", marks=exhaustive),
        pytest.param("no-optimizer", "fail optimizer-state", marks=exhaustive),
        pytest.param("rank-0-loads", "fail optimizer-state", marks=exhaustive),
        pytest.param("no-epoch", "fail sampler-state", marks=exhaustive),
        pytest.param("augment no-position", "fail sampler-state", marks=exhaustive),
        pytest.param("no-scheduler", "fail scheduler-state", marks=exhaustive),
        pytest.param("no-weights", "fail weights-not-restored", marks=exhaustive),
        pytest.param("no-buffers", "fail weights-not-restored", marks=exhaustive),
        pytest.param("no-end", "fail progress-state", marks=exhaustive),
        pytest.param("anneal", "fail other-state", marks=exhaustive),
        pytest.param("typo", "fail restart-breaks", marks=exhaustive),
        pytest.param("never-saves", "inconclusive no-checkpoint", marks=exhaustive),
        pytest.param("when-told", "inconclusive not-resumed", marks=exhaustive),
    ],
)
def test_resume(run, words, expected):
    assert run(check_resume, words) == expected


@exhaustive
def test_a_script_that_resumes_when_told_to(run):
    assert run(check_resume, "when-told", ranks=3, args=["--from", "{checkpoint}"]) == "pass random-state"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        pytest.param("wrapped", "pass wrapper-names", marks=slow),
        pytest.param("no-buffers", "fail checkpoint-incomplete", marks=slow),
        pytest.param("anneal", "fail predictions-differ", marks=exhaustive),
        pytest.param("cut-short", "fail checkpoint-unreadable", marks=exhaustive),
        pytest.param("never-saves", "inconclusive no-checkpoint", marks=exhaustive),
    ],
)
def test_reload(run, words, expected):
    assert run(check_reload, words) == expected


@exhaustive
@pytest.mark.parametrize("library", ["lightning", "trainer", "fsdp"])
def test_the_checkpoints_of_libraries_pass(run, library):
    assert run(check_resume, f"{library} {{output}}", "with_libraries.py").startswith("pass")
    assert run(check_reload, f"{library} {{output}}", "with_libraries.py") == "pass"
