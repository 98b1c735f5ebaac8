import pytest

from instep.gates.restarts import check_reload, check_resume

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
SCRIPT = "keras_resumable.py"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        pytest.param("backup shuffle", "pass sampler-state", marks=slow),
        pytest.param("tf_keras several .weights.h5", "fail optimizer-state scheduler-state", marks=slow),
        pytest.param(".keras", "pass", marks=exhaustive),
        pytest.param("tf_keras several backup", "pass", marks=exhaustive),
        pytest.param("tf_keras .h5 noise", "pass random-state", marks=exhaustive),
        pytest.param("torch .keras", "pass", marks=exhaustive),
        pytest.param("loop", "pass", marks=exhaustive),
        pytest.param("backup mid-epoch", "pass progress-state", marks=exhaustive),
        pytest.param(".weights.h5 warm-up plateau", "pass callback-state", marks=exhaustive),
        pytest.param("no-epoch shuffle", "fail progress-state", marks=exhaustive),
        pytest.param("no-weights sgd constant", "fail weights-not-restored", marks=exhaustive),
        pytest.param("sgd compiles-again", "fail scheduler-state", marks=exhaustive),
        pytest.param("tf_keras loop anneal", "fail other-state", marks=exhaustive),
        pytest.param("when-told", "inconclusive not-resumed", marks=exhaustive),
    ],
)
def test_resume(run, words, expected):
    assert run(check_resume, words, SCRIPT) == expected


@exhaustive
def test_a_tensorflow_checkpoint_is_named_by_its_prefix(run):
    assert run(check_resume, "tf_keras legacy .ckpt when-told", SCRIPT, args=["--from", "{checkpoint}"]) == "pass"


@exhaustive
def test_a_forgotten_initial_epoch_shows_under_a_budget(run):
    found = run(check_resume, "tf_keras .savedmodel no-epoch", SCRIPT, max_steps=7)
    assert found == "fail optimizer-state progress-state"  # tf_keras compiles a SavedModel with a new optimizer


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        pytest.param(".keras no-config", "fail" + " predictions-differ" * 3, marks=slow),
        pytest.param(".keras projection", "fail" + " predictions-differ" * 3, marks=exhaustive),
        pytest.param(".weights.h5", "pass", marks=exhaustive),
        pytest.param("loop", "pass", marks=exhaustive),
        pytest.param("torch .keras", "pass", marks=exhaustive),
        pytest.param("tf_keras several .h5", "pass", marks=exhaustive),
        pytest.param("tf_keras .savedmodel", "pass", marks=exhaustive),
        pytest.param("tf_keras .ckpt", "pass", marks=exhaustive),
        pytest.param("tf_keras loop no-buffers", "fail" + " checkpoint-incomplete" * 2, marks=exhaustive),
        pytest.param(".h5 cut-short", "fail checkpoint-unreadable", marks=exhaustive),
    ],
)
def test_reload(run, words, expected):
    assert run(check_reload, words, SCRIPT) == expected
