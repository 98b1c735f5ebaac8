from pathlib import Path

import pytest

from instep.gates.restarts import check_reload, check_resume
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.results import Result
from instep.records.setups import Setup
from instep.records.store import CaseFolder
from instep.render.terminal import as_text


@pytest.fixture
def allocation():
    with LocalEngine().provision(4, cpu=True) as held:
        yield held


@pytest.fixture
def run(tmp_path, allocation):
    def run(check, words, script="resumable.py", ranks=2, **options):
        (cwd := tmp_path / f"project-{check.__name__}").mkdir()
        setup = Setup(
            script=Path(__file__).with_name(script), args=tuple(words.split()), cwd=cwd, ranks=ranks, timeout=300
        )
        result = check(Runner(allocation, CaseFolder(tmp_path / "case")), setup, **options)
        print(as_text(Result(checks=[result])))
        assert not list(cwd.iterdir())
        return " ".join([result.verdict, *(finding.cause for finding in result.findings)])

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "pass random-state"),
        ("no-optimizer no-position", "fail optimizer-state sampler-state"),
        ("augment", "pass random-state"),
        ("no-optimizer", "fail optimizer-state"),
        ("rank-0-loads", "fail optimizer-state"),
        ("no-epoch", "fail sampler-state"),
        ("augment no-position", "fail sampler-state"),
        ("no-scheduler", "fail scheduler-state"),
        ("no-weights", "fail weights-not-restored"),
        ("no-buffers", "fail weights-not-restored"),
        ("no-end", "fail progress-state"),
        ("anneal", "fail other-state"),
        ("typo", "fail restart-breaks"),
        ("never-saves", "inconclusive no-checkpoint"),
        ("when-told", "inconclusive not-resumed"),
    ],
)
def test_resume(run, words, expected):
    assert run(check_resume, words) == expected


@pytest.mark.slow
def test_a_script_that_resumes_when_told_to(run):
    assert run(check_resume, "when-told", ranks=3, args=["--from", "{checkpoint}"]) == "pass random-state"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("wrapped", "pass wrapper-names"),
        ("no-buffers", "fail checkpoint-incomplete"),
        ("anneal", "fail predictions-differ"),
        ("cut-short", "fail checkpoint-unreadable"),
        ("never-saves", "inconclusive no-checkpoint"),
    ],
)
def test_reload(run, words, expected):
    assert run(check_reload, words) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ["lightning", "trainer", "fsdp"])
def test_the_checkpoints_of_libraries_pass(run, library):
    assert run(check_resume, f"{library} {{output}}", "with_libraries.py").startswith("pass")
    assert run(check_reload, f"{library} {{output}}", "with_libraries.py") == "pass"


@pytest.mark.exhaustive
def test_two_models_with_an_optimizer_each_pass(run):
    assert run(check_resume, "", "two_models.py") == "pass"
    assert run(check_reload, "", "two_models.py") == "pass"
