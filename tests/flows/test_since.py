"""What a failing case says has changed since its last good run. No training is needed."""

import itertools
import json
import shlex
import shutil

import pytest
from git_kit import Repo
from markdown_it import MarkdownIt
from render.test_pages import ODD, Page

from instep.cases import provenance
from instep.cases.outcomes import Outcome, read_outcome
from instep.cases.run import Run
from instep.cases.since import explain_regression
from instep.records.results import CheckResult, Finding, Verdict
from instep.render.changes import as_lines
from instep.render.html import as_html
from instep.render.markdown import case_page
from instep.render.notice import notice_of
from instep.render.terminal import as_text
from instep.suite.load import load_suite

VERSIONS = {"python": "3.11.7", "torch": "2.12.0"}
MARKS = (f"m{number}" for number in itertools.count(100))


def suite_with(more="", program="script: train.py"):
    return f"cases: [{{name: net, {program}, baseline: base.json, checks: {{steps: {{}}, speed: {{}}}}, {more}}}]\n"


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "my project")
    files = dict.fromkeys(["train.py", "model.py", "unused.py", "conf.yaml"], "")
    repo.good = repo.commit("Start", files | {".gitignore": "base.json", "suite.yaml": suite_with()})
    accept(repo, commit=repo.good, versions=VERSIONS)
    return repo


def accept(repo, **origin):
    origin = {"run": "first", "started": "2020-01-01T00:00:00+00:00", **origin}
    repo.write({"base.json": json.dumps({"instep": "baseline", "format": 1, "cases": {"net": {"origin": origin}}})})


def night(repo, verdict="fail", *, check="steps", cause="loss-differs", versions=VERSIONS, imported=("model.py",)):
    run = Run(load_suite(repo.folder / "suite.yaml"), next(MARKS))
    (case,) = run.suite.cases
    findings = [Finding(cause=cause, stage="loss", message="So.")]
    checks = [CheckResult(case="net", check=check, verdict=Verdict(verdict), summary="So.", findings=findings)]
    outcome = Outcome(case="net", checks=checks, about=provenance.of_case(case) | {"versions": {"candidate": versions}})
    explain_regression(run, case, outcome, [str(repo.folder / name) for name in imported])
    run.record(outcome)
    return run


def changes(repo, *verdict, **how):
    return night(repo, *verdict, **how).result().checks[0].changes


def test_commits_files_and_packages_are_told_line_by_line(repo):
    repo.commit("Give it a file", {"suite.yaml": suite_with("args: [--config=conf.yaml]"), "unused.py": "1"})
    silu = repo.commit("Use silu", {"model.py": "1"})
    repo.write({"conf.yaml": "1", "draft.py": ""})
    found = changes(
        repo, versions={"torch": "2.13.0", "python": "3.11.7", "tqdm": "4"}, imported=["model.py", "draft.py"]
    )
    assert as_lines(found, most=1) == [
        f"Since the baseline's run (first, at commit {repo.good[:12]}):",
        "  2 commits:",
        f"    {silu[:12]} Use silu (Ada)",
        "    ... and 1 more",
        "  Changed files that the training imports or is given:",
        "    conf.yaml (uncommitted)",
        "    ... and 1 more",
        "  2 other files changed too.",
        "  Imported but not in git, so they may have changed:",
        "    draft.py",
        "  Changed packages:",
        "    torch 2.12.0 to 2.13.0",
        "To find the commit that changed the maths:",
        f"  cd '{repo.folder}' && instep bisect --good {repo.good[:12]} train.py --config=conf.yaml",
    ]
    assert [file.path for file in found.files] == ["conf.yaml", "model.py"]


def test_the_last_good_run_is_the_newest_that_passed_that_check(repo):
    passed = repo.commit("Fine")
    good = night(repo, "pass", versions={"torch": "2.12.1"})
    repo.commit("Use silu", {"model.py": "1"})
    night(repo, "pass", check="speed")
    night(repo, "pass", cause="expected-failure")
    night(repo, "fail")
    found = changes(repo)
    assert (found.since.run, found.since.commit, found.commit_count) == (good.folder.id, passed, 1)
    assert [(package.was, package.now) for package in found.packages] == [("2.12.1", "2.12.0")]
    accept(repo, commit=repo.good, started="2999-01-01T00:00:00+00:00")
    assert changes(repo).since.is_baseline


@pytest.mark.parametrize(
    ("origin", "sentence"),
    [
        ({"commit": None}, "that run recorded no commit"),
        ({"commit": "0" * 40}, "this clone lacks that commit"),
        ({"commit": "--output=stray"}, "this clone lacks that commit"),
        ({}, "one of the two runs recorded no versions"),
    ],
)
def test_what_the_baseline_lacks_is_said_and_not_guessed(repo, origin, sentence):
    accept(repo, **origin)
    repo.commit("Use silu", {"model.py": "1"})
    found = changes(repo)
    assert sentence in " ".join(as_lines(found))
    assert not (found.commits or found.files or found.bisect)


def test_without_a_repository_packages_are_still_compared(repo):
    shutil.rmtree(repo.folder / ".git")
    assert as_lines(changes(repo))[1:] == [
        "  Commits and files can't be listed: the suite is in no git repository.",
        "  No imported package has changed.",
    ]


def test_where_no_import_is_known_to_have_changed_the_other_files_are_named(repo):
    repo.commit("Tune", {"conf.yaml": "1"})
    for imported, sentence in ((["model.py"], "No file that the training imports"), ([], "imports were not seen")):
        lines = as_lines(changes(repo, imported=imported))
        assert sentence in lines[3] and lines[4:6] == ["  Other changed files:", "    conf.yaml"]


def test_only_a_regression_against_a_baseline_is_explained_and_only_maths_is_bisected(repo):
    assert changes(repo).bisect == ""  # as nothing in git has changed
    repo.commit("Use silu", {"model.py": "1"})
    assert changes(repo, "error") is changes(repo, "inconclusive") is None
    assert changes(repo, "inconclusive", cause="data-differs").bisect
    assert (changes(repo, check="speed").commit_count, changes(repo, check="speed").bisect) == (1, "")
    repo.write({"suite.yaml": "cases: [{name: net, script: train.py, checks: [steps]}]"})
    assert changes(repo) is None


@pytest.mark.parametrize(
    ("suite", "ending"),
    [
        (
            suite_with("ranks: 4, allow: [lr-scaled], args: [a b, $HOME]"),
            "--ranks 4 --allow lr-scaled train.py 'a b' '$HOME'",
        ),
        (suite_with("seeds: [3], timeout: 90", "module: jobs.train"), "--seed 3 --timeout 90 -m jobs.train"),
        (suite_with("", "command: [bash, train.sh]"), "-- bash train.sh"),
        (suite_with("env: {WHERE: hunter2222}"), "--suite {suite} --case=net"),
        (suite_with("args: [--api-key, hunter2222]"), "--suite {suite} --case=net"),
    ],
)
def test_the_command_trains_what_the_case_does_and_holds_no_secret(repo, suite, ending):
    bad = repo.commit("Use silu", {"model.py": "1", "suite.yaml": suite})
    command = f"instep bisect --good {repo.good[:12]} --bad {bad[:12]} "
    assert changes(repo).bisect.endswith(command + ending.format(suite=shlex.quote(str(repo.folder / "suite.yaml"))))


def test_every_report_has_it_with_users_text_as_text_and_without_secrets(repo):
    token = "hf_" + "aB3" * 12
    repo.commit(f"Use {token}", {"model.py": "1"})
    odd = repo.commit(f"{ODD}\x1b[2J", {"odd\nFAIL.py": ""})
    run = night(repo, imported=["model.py", "odd\nFAIL.py"], versions={"torch": "2.13.0"})
    result = run.result()
    pages = [Page(as_html(result)), Page(MarkdownIt("commonmark").render(case_page("net", result.checks)))]
    for page in pages:
        assert f"{odd[:12]} {ODD}\\x1b[2J (Ada)" in page.texts and not {"b", "em"} & set(page.tags)
    for text in (as_text(result), notice_of(result).body, *("\n".join(page.texts) for page in pages)):
        assert all(
            word in text for word in (odd[:12], "model.py", "odd\\nFAIL.py", "2.12.0 to 2.13.0", "instep bisect")
        )
        assert token not in text and "\x1b" not in text
    assert token not in run.folder.result.read_text()
    assert read_outcome(run.folder.case("net")).checks[0].changes == result.checks[0].changes
