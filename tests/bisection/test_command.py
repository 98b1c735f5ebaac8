"""`instep bisect` as users run it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from git_kit import Repo
from suite_kit import processes_with, run_of, until

from instep.cases.run import ready_suite
from instep.cli import main
from instep.flows.case import validate_case

TRAIN = """
import json
import torch
import torch.distributed as dist
from net.model import build

dist.init_process_group("gloo")
points = torch.tensor(json.load(open("data/points.json")))[dist.get_rank() :: dist.get_world_size()]
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(build())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in points.split(2):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""
MODEL = """
from torch import nn
class Act(nn.Module):
    def forward(self, x): return nn.functional.gelu(x)
def build():
    model = nn.Sequential(nn.Linear(2, 4))
    model.act, model.head = Act(), nn.Linear(4, 1)
    return model
"""
CASE = "name: net, ranks: 2, reference: none, baseline: base.json, checks: {steps: {steps: 3}}"
INSTEP = [sys.executable, "-m", "instep"]


@pytest.fixture
def repo(tmp_path, monkeypatch):
    repo = Repo(tmp_path / "my project")
    points = json.dumps([[number / 7, 1 - number / 5] for number in range(16)])
    suite = f"engine: {{cpu: true}}\ncases: [{{script: jobs/train.py, {CASE}}}]\n"
    files = {"jobs/train.py": TRAIN, "src/net/model.py": MODEL, "data/points.json": points, "suite.yaml": suite}
    repo.good = repo.commit("Start", files | {".gitignore": "data/\n"})
    monkeypatch.chdir(repo.folder)
    monkeypatch.setenv("PYTHONPATH", str(repo.folder / "src"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return repo


def bisect(repo, *words):
    output = repo.folder.parent / "result.json"
    done = subprocess.run([*INSTEP, "bisect", f"--good={repo.good}", "--cpu", f"--json={output}", *words])
    return done.returncode, json.loads(output.read_text())


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--good nowhere jobs/train.py", "has no commit 'nowhere'"),
        ("--good=--all jobs/train.py", "has no commit '--all'"),
        ("--good HEAD~1 --bad HEAD:suite.yaml jobs/train.py", "--bad: "),
        ("--good HEAD jobs/train.py", "Give --good an earlier commit"),
        ("--good HEAD --bad HEAD~1 jobs/train.py", "Swap them"),
        ("--good HEAD~1", "Name what to train"),
        ("--good HEAD~1 absent.py", "does not exist"),
        ("--good HEAD~1 --allow los-differs jobs/train.py", "Did you mean loss-differs?"),
        ("--good HEAD~1 --json suite.yaml jobs/train.py", "is not a result of instep"),
        ("--good HEAD~1 --case net jobs/train.py", "Give --suite too"),
        ("--good HEAD~1 --suite suite.yaml jobs/train.py", "not both"),
        ("--good HEAD~1 --suite suite.yaml --case other", "has no case `other`"),
    ],
)
def test_wrong_usage_starts_nothing(repo, instep_home, capsys, words, problem):
    repo.commit("Later")
    assert main(["bisect", *words.split()]) == 2
    assert problem in capsys.readouterr().err
    assert not (instep_home / "runs").exists()


def test_outside_a_repository_there_is_nothing_to_search(repo, capsys):
    shutil.rmtree(repo.folder / ".git")
    assert main(["bisect", "--good", "HEAD~1", "jobs/train.py"]) == 2
    assert "is in no git repository" in capsys.readouterr().err


def test_a_good_commit_without_the_script_is_an_error(repo):
    repo.commit("Add another", {"other.py": ""})
    page, junit = (repo.folder.parent / name for name in ("report.html", "junit.xml"))
    code, result = bisect(repo, f"--html={page}", f"--junit={junit}", "other.py")
    assert "other.py does not exist" in page.read_text() and 'errors="1"' in junit.read_text()
    assert code == 4
    assert "can't run. The script other.py does not exist" in result["checks"][0]["summary"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_search_leaves_nothing_behind(repo, tmp_path, instep_home, ending):
    good = repo.commit("Wait", {"wait.py": "import time; print('waiting'); time.sleep(900)"})
    repo.commit("Later")
    (temporary := tmp_path / "tmp").mkdir()
    before, command = repo.state(), [*INSTEP, "bisect", "--good", good, "--cpu", "wait.py", str(tmp_path)]
    heeded = partial(signal.signal, ending, signal.SIG_DFL)  # a job in the background inherits that it is ignored
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}, preexec_fn=heeded) as search:
        until(lambda: any("waiting" in log.read_text() for log in instep_home.rglob("rank-1.log")), 60)
        search.send_signal(ending)
    assert search.returncode == 130
    assert not (processes_with(tmp_path) or list(temporary.iterdir()) or list(instep_home.glob("runs/*/*")))
    assert repo.state() == before


@pytest.mark.slow
def test_a_failing_nightly_gives_the_command_that_finds_the_commit(repo):
    def night():
        run = run_of(ready_suite("suite.yaml"))
        run.record(validate_case(run, run.suite.cases[0]))
        return run.result().checks[0]

    night()
    assert main(["baseline", "accept", "latest"]) == 0
    broken = repo.commit("Break", {"jobs/train.py": "import absent"})
    repo.commit("Mend", {"jobs/train.py": TRAIN})
    culprit = repo.commit("Use silu", {"src/net/model.py": MODEL.replace("gelu", "silu")})
    repo.commit("Move the line", {"src/net/model.py": "\n" + MODEL.replace("gelu", "silu")})
    failed = night()
    assert failed.findings[0].message.startswith("act has changed since the baseline: it gives another output")
    assert [file.path for file in failed.changes.files] == ["src/net/model.py"]
    assert (failed.changes.commits[-1].id, failed.changes.packages) == (broken, [])

    before = repo.state()
    done = subprocess.run(failed.changes.bisect, shell=True, cwd="/", capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith(f"FAIL  The maths changed with commit {culprit[:12]} Use silu (Ada)\nStep 0, loss: ")
    assert "  src/net/model.py:4  def forward(self, x): return nn.functional.silu(x)\n" in done.stdout
    assert repo.state() == before


@pytest.mark.exhaustive
def test_a_suites_module_with_its_variables_and_a_crash_beside_the_change(repo, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    broken = repo.commit("Break", {"jobs/train.py": "import absent"})
    faster = repo.commit("Mend", {"jobs/train.py": TRAIN.replace("lr=0.1", "lr=0.2")})
    repo.write({"suite.yaml": f"cases: [{{module: jobs.train, env: {{PYTHONPATH: src}}, {CASE}}}]\n"})
    code, result = bisect(repo, "--suite=suite.yaml")
    assert (code, [commit["id"] for commit in result["bisect"]["suspects"]]) == (3, [broken, faster])
    assert [finding["cause"] for finding in result["findings"]] == ["schedule-differs", "skipped-commits"]
    assert not any(line.startswith("Not in git") for line in result["checks"][0]["details"])


@pytest.mark.exhaustive
def test_a_command_whose_uncommitted_changes_give_it_other_samples(repo):
    repo.write({"jobs/train.py": TRAIN.replace("points.split", "(points * 2).split")})
    code, result = bisect(repo, "--", "torchrun", "--nproc-per-node={ranks}", "--master-port={port}", "jobs/train.py")
    assert (code, result["bisect"]["commit"]["subject"]) == (1, "uncommitted changes")
    assert [(finding["cause"], finding["severity"]) for finding in result["findings"]] == [("data-differs", "fault")]


@pytest.mark.exhaustive
def test_a_script_that_never_repeats_itself_blames_no_commit(repo):
    repo.good = repo.commit("Seed by the clock", {"jobs/train.py": TRAIN.replace("manual_seed(0)", "seed()")})
    repo.commit("Later")
    code, result = bisect(repo, "jobs/train.py")
    assert (code, [finding["cause"] for finding in result["findings"]]) == (3, ["unrepeatable"])
