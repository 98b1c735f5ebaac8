import sys
import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from instep.cli import main
from instep.errors import InputError
from instep.suite.load import load_suite, ready_suites

EXAMPLE = """\
name: nightly
engine: {kind: local}
cases:
  - name: convnet
    script: train.py
    args: [--epochs, 3]
    ranks: 2
    timeout: 600
    reference: {ranks: 1}
    checks:
      steps: {}
      parity: {loss: {atol: 1e-4}}
      accuracy: {val_accuracy: {min: 0.9}}
      speed: {min_efficiency: 0.7}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "nightly.yaml"
        path.write_bytes(textwrap.dedent(text).encode() if isinstance(text, str) else text)
        return load_suite(path)

    return load


@pytest.fixture
def cases(load):
    return lambda keys: load(f"cases: [{{script: train.py, checks: [steps], {keys}}}]").cases


def test_the_example_becomes_two_set_ups_and_their_limits(load, tmp_path):
    [case] = load(EXAMPLE).cases
    assert (case.candidate.script, case.candidate.cwd) == (tmp_path / "train.py", tmp_path)
    assert [(side.ranks, side.args, side.timeout) for side in case.sides] == [
        (2, ("--epochs", "3"), 600),
        (1, ("--epochs", "3"), 600),
    ]
    assert case.checks.names == ["steps", "parity", "accuracy", "speed"]
    assert case.full.parity["loss"].atol == 1e-4


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("\n", "\r\n").encode(),
        EXAMPLE.replace("\n", "\r").encode(),
        EXAMPLE.replace("\n", "  \n\n").rstrip().encode(),
        f"---\n{EXAMPLE}...\n".encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "spaces", "markers"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(EXAMPLE)


def test_arguments_and_variables_keep_the_text_that_was_typed(cases):
    [case] = cases("args: [1e-4, 010, 1.10, no, null, ~, True, 1_000, 12:30, {output}, ''], env: {A: 1.0, B: null}")
    assert case.candidate.args == ("1e-4", "010", "1.10", "no", "null", "~", "True", "1_000", "12:30", "{output}", "")
    assert case.candidate.env == {"A": "1.0", "B": "null"}


def test_a_line_of_arguments_is_split_as_a_shell_would(cases):
    assert cases("args: --name 'two words'")[0].candidate.args == ("--name", "two words")


def test_a_matrix_expands_over_ranks_options_placeholders_and_argument_lists(cases):
    made = cases("args: ['size={size}'], matrix: {ranks: [2, 4], --lr: [1e-3], size: [8, 16], args: [[--amp]]}")
    assert [case.name for case in made] == [
        f"train[ranks={ranks},lr=1e-3,size={size},--amp]" for ranks in (2, 4) for size in (8, 16)
    ]
    assert [side.ranks for side in made[3].sides] == [4, 1]
    assert {side.args for side in made[3].sides} == {("size=16", "--amp", "--lr", "1e-3")}


def test_cases_are_chosen_by_their_own_name_or_their_matrix(load):
    suite = load("cases: [{script: grid.py, checks: steps, matrix: {ranks: [2, 3]}}, {script: b.py, checks: steps}]")
    assert len(suite.only(["grid"]).cases) == 2
    assert [case.name for case in suite.only(["b", "grid[ranks=3]"]).cases] == ["grid[ranks=3]", "b"]
    with pytest.raises(InputError, match=r"no case `gird`\. Did you mean `grid`"):
        suite.only(["gird"])


def test_the_reference_inherits_what_it_does_not_set(cases, tmp_path):
    [case] = cases("env: {A: 1, B: 2}, args: [x], reference: {command: bash old.sh, env: {B: 3}, python: old/python}")
    reference = case.reference
    assert (reference.script, reference.command, reference.args) == (None, ("bash", "old.sh"), ("x",))
    assert (reference.env, reference.python) == ({"A": "1", "B": "3"}, str(tmp_path / "old/python"))


@pytest.mark.parametrize(
    ("own", "matched"),
    [
        ("args: [--batch-size, 8, --lr, 1]", True),
        ("args: [--batch-size=16]", False),
        ("args: [data.bs=16]", False),
        ("env: {GLOBAL_BATCH: 16}", False),
        ("args: [-n, 16], match_batch: false", False),
    ],
)
def test_a_batch_that_the_reference_sets_for_itself_is_left_alone(cases, own, matched):
    assert cases(f"args: [--batch-size, 8], reference: {{{own}}}")[0].reference.match_batch is matched


def test_cases_share_keys_through_anchors(load):
    text = """
    x-common: &common {script: a.py, ranks: 3, checks: [steps], seeds: 2}
    cases: [{<<: *common, name: one}, {<<: *common, name: two, ranks: 4}]
    """
    assert [(case.ranks, case.full.seeds) for case in load(text).cases] == [(3, (0, 1)), (4, (0, 1))]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ranks: 2", "rnaks: 2", "line 7: the case has no key `rnaks`. Did you mean `ranks`?"),
        ("cases:", "case:", "line 3: the suite has no key `case`. Did you mean `cases`?"),
        ("atol", "atoll", "line 12: `loss` has no key `atoll`. Did you mean `atol`?"),
        ("speed", "sped", "line 14: `checks` has no key `sped`. Did you mean `speed`?"),
        ("{ranks: 1}", "{ranks:1}", "line 9: `reference` has no key `ranks:1`. Put a space after the colon."),
        ("timeout: 600", "ranks: 3", "line 8: `ranks` is already set on line 7. Keep one of the two."),
        ("ranks: 2", "ranks: two", "line 7: `ranks` must be a whole number, not `two`."),
        ("ranks: 2", "ranks: 0", "line 7: `ranks` must be greater than or equal to 1, not `0`."),
        ("600", "10m", "line 8: `timeout` must be a number, not `10m`."),
        ("1e-4", "nan", "line 12: `atol` must be a finite number, not `nan`."),
        ("3]", "[3]]", "line 6: item 2 of `args` must be text, not a list. If it is text, put it in quotes."),
        ("script: train.py", "cwd: .", "line 4: the case has nothing to run. Give it a `script` or a `command`."),
        ("timeout: 600", "command: a", "line 4: the case has both `script` and `command`. Keep one."),
        ("script: train.py", "command: a && b", "line 5: `command` holds `&&`, but no shell runs it."),
        ("timeout: 600", "allow: [gradient-scael]", "line 8: There is no cause named 'gradient-scael' to allow. Did"),
        ("timeout: 600", "expect_failure: true", "line 8: `expect_failure` takes the reason why the case fails"),
        ("timeout: 600", "matrix: {lr: [1, 2]}", "line 4: nothing uses the matrix's `lr`. Write `--lr` to pass"),
        ("timeout: 600", "matrix: {ranks: [2, 2]}", "line 4: there is already a case `convnet[ranks=2]`."),
        ("timeout: 600", "matrix: {ranks: []}", "line 8: `ranks` is empty."),
        ("min_efficiency", "max_slowdown", "line 4: max_slowdown and max_extra_seconds_per_epoch compare like with"),
        ("{ranks: 1}", "none", "line 4: There is nothing to judge parity of loss against."),
        ("local}", "slurm, partiton: a}", "line 2: `engine` has no key `partiton`. Did you mean `partition`?"),
        ("local}", "local, nodes: 2}", "line 2: `engine` has no key `nodes`. It belongs to another `kind`."),
        ("local}", "slrum}", "line 2: `engine` must be of kind local or slurm, not `slrum`."),
        ("name: nightly", "schedule: nightly", "line 1: `cron` is not a cron line"),
        ("name: nightly", "schedule: {timezone: Berlin}", "line 1: `timezone` is not a time zone."),
        ("name: nightly", "notify: team", "line 1: item 1 of `notify` must name a Prefect block as TYPE/NAME"),
        ("    ranks: 2", "\tranks: 2", "line 7: not valid YAML: found character '\\t'"),
        ("3]", "3", "line 7: not valid YAML: expected ',' or ']'"),
        ("train.py", "!!python/name:os.getcwd x", "line 5: the tag"),
    ],
)
def test_a_mistake_gets_its_line_and_its_fix(load, tmp_path, old, new, message):
    with pytest.raises(InputError) as refusal:
        load(EXAMPLE.replace(old, new))
    [line] = str(refusal.value).splitlines()
    assert line.startswith(f"{tmp_path / 'nightly.yaml'}, {message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a suite"),
        ("cases: []", "`cases` is empty"),
        ("cases: [{script: a.py}]", "the case needs `checks`"),
        ("cases: [{script: a.py, checks: {}}]", "names no check"),
        ("cases: [{script: a.py, checks: [steps], reference: null}]", "the step check has nothing to compare with"),
        ("name:\xa0a\ncases: []", "holds no-break spaces"),
        ("format: 2\nnovelty: 1", "of format 2. Upgrade instep"),
        ("name: café".encode("utf-16-le"), "Save it as UTF-8"),
        ("#" * 300_000, "larger than a suite may be"),
        ("a: " + "[" * 5000, "may nest 20 deep"),
        ("a: &a [*a]", "may nest 20 deep"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "100,000 values"),
        (f"cases: [{{script: a, checks: steps, matrix: {{-a: &n {list(range(40))}, -b: *n}}}}]", "makes 1,600 cases"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_usable_suite_is_refused(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


SCRAPS = st.sampled_from(["", "~", "[]", "{}", "[[]]", "{a}", "{a: }", "[~]", "-1", "x", "'", "*a", "{[]: 1}", '"\\0"'])
KEYS = "name script args command env matrix reference checks seeds history baseline allow expect_failure secrets <<"


@settings(
    derandomize=True, max_examples=150, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.dictionaries(st.sampled_from(KEYS.split()), SCRAPS, max_size=2))
def test_any_values_give_a_suite_or_a_message_with_a_line(load, values):
    lines = [f"{key}: {value}" for key, value in ({"script": "a.py", "checks": "steps"} | values).items()]
    try:
        assert load("cases:\n  - " + "\n    ".join(lines)).cases
    except InputError as error:
        assert ", line " in str(error)


@pytest.mark.parametrize("name", ready_suites())
def test_a_ready_suite_loads_by_its_name_from_anywhere(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts = [side.script for case in load_suite(name).cases for side in case.sides if side.script]
    assert scripts and all(script.is_file() for script in scripts)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.text(st.characters(exclude_characters="\0")) | st.sampled_from(["-", "--", "null", "a: b", "{x}"])))
def test_init_writes_the_arguments_so_that_they_read_back_unchanged(tmp_path_factory, arguments):
    folder = tmp_path_factory.mktemp("init")
    (folder / "train.py").touch()
    assert main(["init", "--output", str(folder / "suite.yaml"), str(folder / "train.py"), *arguments]) == 0
    [case] = load_suite(folder).cases
    assert (case.candidate.script, list(case.candidate.args)) == (folder / "train.py", arguments)


def test_init_takes_a_module_or_a_command_and_replaces_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "-m", "project.train", "--lr", "1"]) == 0
    assert main(["init", "-o", "other.yaml", "--", sys.executable, "-u", "train.py"]) == 0
    assert main(["init", "-m", "another"]) == 2
    assert "suite.yaml exists already" in capsys.readouterr().err
    [module], [command] = load_suite("suite.yaml").cases, load_suite("other.yaml").cases
    assert (module.candidate.module, module.candidate.args) == ("project.train", ("--lr", "1"))
    assert command.candidate.command == (sys.executable, "-u", "train.py")
