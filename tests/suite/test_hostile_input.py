"""Suites and paths that once stalled the reader or ended in a traceback. A stall would outlast any test run."""

import pytest

from instep import InputError, assert_in_step
from instep.cli import main
from instep.suite.load import load_suite

CASE = "cases: [{script: train.py, checks: [steps], %s}]\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    (tmp_path / "a.csv").write_text("step,loss\n0,1\n")


def read(tmp_path, text):
    (tmp_path / "suite.yaml").write_text(text)
    return load_suite(tmp_path)


def aliases(name, count):
    return ",".join([f"*{name}"] * count)


def test_layers_of_merges_are_read_and_the_first_source_wins(tmp_path):
    lines = [f"x-0-{place}: &m0_{place} {{timeout: {place + 1}}}" for place in range(40)]
    for layer in range(1, 4):
        below = ",".join(f"*m{layer - 1}_{place}" for place in range(40))
        lines += [f"x-{layer}-{place}: &m{layer}_{place} {{<<: [{below}]}}" for place in range(40)]
    sources = ",".join(f"*m3_{place}" for place in range(40))
    cases = ",".join(f"{{name: c{n}, script: train.py, checks: [steps], <<: [{sources}]}}" for n in range(20))
    assert read(tmp_path, "\n".join([*lines, f"cases: [{cases}]"])).cases[0].candidate.timeout == 1


DOUBLING = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [{aliases(f'a{n - 1}', 9)}]\n" for n in range(1, 12))
KEYS = ", ".join(f"k{n}: v" for n in range(600))
STALLS = {
    "nested aliases": (DOUBLING, "100,000 values"),
    "a key of nested aliases": (f"args: [{{? [{DOUBLING.replace('x-', 'y').replace(chr(10), ',')}]: }}]", "plain text"),
    "an alias of itself": ("x-a: &a [*a]", "20 deep"),
    "a merge of itself": ("x-a: &a {<<: *a}", "4 deep"),
    "wide merges": (f"x-a: &a {{{KEYS}}}\nx-b: {{<<: [{aliases('a', 2000)}]}}", "merges more"),
    "a long text": (f"x-a: &a {'w' * 20_000}\n" + CASE % f"args: [{aliases('a', 200)}]", "2,000,000 characters"),
    "a matrix of it": (
        f"x-a: &a {'w' * 2000}\n" + CASE % f"args: [{aliases('a', 200)}], matrix: {{--n: {list(range(900))}}}",
        "too large",
    ),
    "filled in": (
        CASE % f"args: ['{'{a}' * 999}{{b}}{{c}}'], matrix: {{a: '{'{b}' * 999}', b: '{'{c}' * 999}', c: {'w' * 999}}}",
        "filling in",
    ),
}


@pytest.mark.parametrize("kind", STALLS)
def test_what_would_grow_without_bound_is_refused(tmp_path, kind):
    text, problem = STALLS[kind]
    with pytest.raises(InputError, match=problem):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "entry",
    [
        "baseline: ~nosuchuser/b.json",
        "history: ~nosuchuser/log.csv",
        "cwd: ~nosuchuser",
        "python: ~nosuchuser/bin/python",
        "reference: {script: ~nosuchuser/old.py}",
        'baseline: "b\\0.json"',
        'env: {"A=B": c}',
        "env: {A=B}",
        'env: {"": c}',
        'env: {"A\\0": c}',
        'env: {A: "\\0"}',
        'reference: {env: {"A=B": c}}',
        'secrets: {"A=B": c}',
    ],
)
def test_a_suite_with_an_impossible_path_or_variable_is_refused_by_line(tmp_path, entry, capsys):
    (tmp_path / "suite.yaml").write_text(CASE % entry)
    assert main(["run", "suite.yaml", "--list"]) == 2
    assert "suite.yaml, line 1: " in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "run {}",
        "show {}",
        "trend {}",
        "doctor {}",
        "baseline accept {}",
        "compare {} a.csv",
        "compare a.csv {}",
        "init {}",
        "check {}",
        "check --python {} train.py",
        "check --reference-script {} train.py",
    ],
)
def test_an_unknown_users_home_is_refused(command, capsys):
    assert main(command.format("~nosuchuser/x").split()) == 2
    assert "~nosuchuser/x" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["check train.py", "run demo", "trend demo", "baseline accept latest", "doctor"])
def test_so_it_is_in_instep_home(command, monkeypatch, capsys):
    monkeypatch.setenv("INSTEP_HOME", "~nosuchuser/runs")
    assert main(command.split()) == 2
    assert "INSTEP_HOME: Can't find ~nosuchuser/runs" in capsys.readouterr().err


def test_a_file_may_be_named_with_a_tilde(tmp_path):
    (tmp_path / "a.csv").rename("~a.csv")
    assert main(["show", "~a.csv"]) == 0


@pytest.mark.parametrize("env", [{"A=B": "c"}, {"": "c"}, {"A\0": "c"}, {"A": "\0"}])
def test_the_assertion_refuses_a_variable_that_cannot_be_set(env):
    with pytest.raises(InputError, match="can't be set"):
        assert_in_step("train.py", env=env)
