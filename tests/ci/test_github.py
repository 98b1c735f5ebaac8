"""What GitHub's runner gets from a result, and what it must not get from a training."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from instep.cli import main
from instep.cli.github_shield import inert_document, inert_output, inert_text, runners_files_withheld
from instep.cli.results import deliver
from instep.records.results import CheckResult, Finding, Result, SourceLine, Verdict
from instep.records.setups import Setup
from instep.render.annotations import annotations
from instep.render.job_summary import job_summary
from instep.render.junit import as_junit
from instep.runs.destinations import Destinations
from instep.runs.output_kinds import RESULT

WORKSPACE = Path("/repository")
HOSTILE = "first\n::error::forged\n \t::add-mask::x\rsee ##[error]forged, std::vector and 100%0A"


def finding(file="/repository/src/model.py", **fields):
    lines = [SourceLine(file, 88, "model.py:88", "h = h % 2"), SourceLine("/repository/lib.py", 1, "lib.py:1", "")]
    usual = {"cause": "loss-differs", "stage": "loss", "step": 0, "message": "It differs.", "lines": lines}
    return Finding(**usual | ({} if file else {"lines": []}) | fields)


def check(verdict, *findings, **fields):
    usual = {"case": "lm", "check": "steps", "summary": "So.", "script": "/repository/train.py", "seconds": 1.5}
    return CheckResult(verdict=Verdict(verdict), findings=list(findings), **usual | fields)


def suite(*checks):
    return Result(checks=list(checks), about={"suite": "nightly", "devices": "", "remarks": [], "cases": []})


def commands_in(printed):
    """The lines that the runner would try to obey."""
    return [line for line in re.split("[\r\n]", printed) if line.lstrip().startswith("::") or "##[" in line]


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(WORKSPACE))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    return tmp_path / "summary.md"


def test_a_fault_is_annotated_on_its_line_with_the_runners_escapes():
    failed = check("fail", finding("/repository/a,b:c%.py"), case="lm[a=1,b=2]")
    assert annotations(suite(failed), WORKSPACE) == [
        "::error file=a%2Cb%3Ac%25.py,line=88,title=instep%3A lm[a=1%2Cb=2]%2C steps (loss-differs)::"
        "Step 0, loss: it differs (loss-differs).%0Amodel.py:88  h = h %25 2%0Alib.py:1"
    ]


@pytest.mark.parametrize(
    ("judged", "starts"),
    [
        (check("pass"), []),
        (check("fail", finding(None)), ["::error file=train.py"]),
        (check("fail", finding("/repository-2/model.py")), ["::error file=train.py"]),
        (check("fail", finding(None), script="/elsewhere/train.py"), ["::error"]),
        (check("error", log="Traceback"), ["::error file=train.py"]),
        (check("inconclusive", finding(severity="note")), ["::error file=src/model.py,line=88"]),
        (check("pass", finding(severity="note")), ["::notice file=src/model.py,line=88"]),
        (check("pass", finding(severity="note"), finding(cause="expected-failure", severity="note")), []),
    ],
)
def test_each_verdict_has_its_level_and_the_nearest_place(judged, starts):
    assert [re.split("[ ,]title=", each)[0] for each in annotations(suite(judged), WORKSPACE)] == starts


@pytest.mark.parametrize(
    ("program", "file"),
    [
        ({"module": "lm.train"}, "lm/train.py"),
        ({"module": "installed.train"}, None),
        ({"command": ("torchrun", "--log", "absent.py", "lm/train.py")}, "lm/train.py"),
        ({"command": ("make", "train")}, None),
    ],
)
def test_a_module_or_a_command_leads_to_its_script(tmp_path, program, file):
    (tmp_path / "lm").mkdir()
    (tmp_path / "lm/train.py").touch()
    assert Setup(cwd=tmp_path, ranks=2, **program).main_file == (file and str(tmp_path / file))


def test_a_workspace_behind_a_link_is_still_the_root(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    [command] = annotations(suite(check("fail", finding(f"{tmp_path}/real/model.py"))), tmp_path / "link")
    assert command.startswith("::error file=model.py,line=88,")


def test_a_matrix_shares_one_annotation_and_leaves_room_for_other_faults():
    broken = [check("error", case=f"b{number}", summary=f"Rank {number} died.") for number in range(20)]
    matrix = [check("fail", finding(), case=f"m{number}") for number in range(20)]
    commands = annotations(suite(*broken, *matrix, check("fail", finding(cause="other"))), WORKSPACE)
    assert len(commands) == 10
    assert "Also in: m1, steps; m2, steps;" in commands[0] and "(other)" in commands[1]


@pytest.mark.parametrize(
    ("judged", "attributes"),
    [
        (check("fail", finding(step=3, file=None), finding()), {"time": "1.500", "file": "src/model.py", "line": "88"}),
        (check("fail", finding(None), finding(step=3)), {"time": "1.500", "file": "train.py"}),
        (check("pass", finding(severity="note")), {"time": "1.500", "file": "train.py"}),
        (check("pass", seconds=None, script=None), {}),  # as an earlier release stored it
    ],
)
def test_junit_has_the_time_and_the_first_faults_place(judged, attributes):
    root = ElementTree.fromstring(as_junit(suite(judged, check("pass", case="b", seconds=2)), WORKSPACE))
    assert root.find("testsuite/testcase").attrib == {"classname": "nightly.lm", "name": "steps", **attributes}
    assert float(root.get("time")) == 2 + (judged.seconds or 0)


def test_the_summary_puts_failures_first_and_keeps_users_text_as_text():
    odd = "<img src=x> [a](b) | @team"
    result = suite(check("pass", case="quiet"), check("fail", finding(message=odd), case=odd, log=f"```\n{odd}"))
    page = MarkdownIt("commonmark").enable("table").render(job_summary(result, 10_000))
    assert "<img" not in page and "<a " not in page
    assert (page.count("<td>"), page.count("<h2>"), page.count("<pre>")) == (10, 1, 1)
    assert page.index("<td>FAIL") < page.index("<td>PASS") and "model.py:88" in page


def test_the_summary_is_appended_and_stays_within_githubs_limit(summary):
    summary.write_text("x" * 500_000)
    checks = [check("error", case=f"c{number}", log="é" * 12_000) for number in range(150)]
    assert deliver(suite(*checks, check("fail", finding())), Destinations({}), to_github=True) == 1
    written = summary.read_text()
    assert 900_000 < summary.stat().st_size < 1 << 20
    assert "x\n\n# instep run nightly: FAIL\n" in written and "## lm, steps: FAIL" in written
    assert written.count("```") % 2 == 0 and "Parts are missing" in written


@pytest.mark.parametrize(
    ("spoil", "reason"), [(Path.mkdir, "directory"), (lambda p: p.write_text("x" * 2**20), "full")]
)
def test_a_summary_that_cannot_be_written_changes_no_verdict(summary, capsys, spoil, reason):
    spoil(summary)
    assert deliver(Result(checks=[check("pass")]), Destinations({}), to_github=True) == 0
    assert re.search(f"was not written, which changes no verdict: .*{reason}", capsys.readouterr().err)


def test_outside_actions_nothing_is_added(summary, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "false")
    assert deliver(Result(checks=[check("fail", finding())]), Destinations({}), to_github=True) == 1
    assert (summary.exists(), commands_in(capsys.readouterr().out)) == (False, [])


def test_stdout_holds_the_json_alone_and_our_annotation_is_the_only_command(summary, capfd):
    failed = check("fail", finding(message=HOSTILE), summary=HOSTILE, details=[HOSTILE], log=HOSTILE)
    with inert_output():
        deliver(Result(checks=[failed]), Destinations({"--json": (Path("/dev/stdout"), RESULT)}), to_github=True)
    out, err = capfd.readouterr()
    assert (json.loads(out)["checks"][0]["log"], commands_in(out)) == (HOSTILE, [])
    [command] = commands_in(err)
    assert command.startswith("::error file=src/model.py,line=88,") and "##[" not in command


def test_text_and_xml_lose_their_commands_and_nothing_else():
    assert (
        inert_text(HOSTILE)
        == "first\n: :error::forged\n \t: :add-mask::x\rsee ## [error]forged, std::vector and 100%0A"
    )
    assert not commands_in(inert_text(":::error::\n###[[a]\n\N{NO-BREAK SPACE}::error::"))
    xml = as_junit(suite(check("error", summary=HOSTILE)), WORKSPACE).decode()
    assert commands_in(xml) and not commands_in(inert_document(xml))
    assert ElementTree.canonicalize(inert_document(xml)) == ElementTree.canonicalize(xml)


def test_a_refusal_is_no_command_either(summary, capsys):
    assert main(["run", "##[error]\n::error::x"]) == 2
    refusal = capsys.readouterr().err
    assert "does not exist" in refusal and not commands_in(refusal)


def test_the_runners_files_are_withheld_only_for_a_while(summary):
    with runners_files_withheld():
        assert os.environ["GITHUB_STEP_SUMMARY"] == os.devnull
    assert os.environ["GITHUB_STEP_SUMMARY"] == str(summary)


def test_a_real_check_reports_a_crash_everywhere_and_its_training_reaches_nothing(summary, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    (tmp_path / "train.py").write_text(
        "import os\n"
        "print('from the', 'training', file=open(os.environ['GITHUB_STEP_SUMMARY'], 'a'), flush=True)\n"
        "raise RuntimeError('##[error]forged')\n"
    )
    options = ["--cpu", "--guard=none", "--junit=junit.xml", "--html=report.html"]
    command = [sys.executable, "-m", "instep", "check", *options, "train.py", "--api-key", "hunter2-hunter2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 4, done.stderr
    [annotation] = commands_in(done.stdout + done.stderr)
    assert annotation.startswith("::error file=train.py,") and "RuntimeError" in annotation
    assert "RuntimeError" in summary.read_text() and "from the training" not in summary.read_text()
    test = ElementTree.parse(tmp_path / "junit.xml").find("testsuite/testcase")
    assert test.get("file") == "train.py" and float(test.get("time")) > 0
    page = (tmp_path / "report.html").read_text()
    assert "RuntimeError" in page and "train.py --api-key" in page and "hunter2" not in page


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_accepts_the_manuals_workflow(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
    [workflow] = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    done = subprocess.run(["actionlint", "-"], input=workflow, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
