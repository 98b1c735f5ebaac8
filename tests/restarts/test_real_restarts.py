from pathlib import Path

import pytest

from instep.gates.restarts import check_reload, check_resume

ONE_SHARD = Path(__file__).parents[3] / "shared/scripts/faulty/checkpoint_of_one_shard.py"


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


@pytest.mark.exhaustive
@pytest.mark.skipif(not ONE_SHARD.exists(), reason="needs the shared scripts")
def test_a_checkpoint_of_one_ranks_shards_is_incomplete(run):
    assert run(check_reload, "", ONE_SHARD) == "fail checkpoint-incomplete"
