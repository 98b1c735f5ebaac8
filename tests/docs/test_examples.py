"""The manual's examples, as a reader would paste them into a project with a train.py."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import yaml

from instep.gates.histories import Histories
from instep.suite.load import load_suite
from instep.suite.models import SuiteFile

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language, section=None):
    text = PAGES[page].read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].partition("\n## ")[0]
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(text) for _, text in found]


def commands(page):
    """Without those that serve until Ctrl-C or run a ready suite, which have tests of their own."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [line for line in lines if re.match(r"printf |instep (?!up |run (demo|keras))", line)]


def run(command, shell=False):
    return subprocess.run(command, shell=shell, capture_output=True, text=True, timeout=1200, check=False)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "package").mkdir()
    for name in ("train.py", "package/train.py"):
        shutil.copy(ROOT / "tests" / "histories" / "scripts" / "train.py", tmp_path / name)
    (tmp_path / "train.sh").write_text("torchrun --nproc-per-node 2 train.py\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / ".prefect"))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"](docs/{page}.md) |" not in PAGES["README"].read_text()] == ["README"]


def test_the_architecture_names_the_contracts_layers_and_files_that_exist():
    page = PAGES["architecture"].read_text()
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [layers] = [contract["layers"] for contract in contracts if contract.get("containers") == ["instep"]]
    assert [row.replace("`, `", " | ") for row in re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)] == layers
    files = [str(path) for folder in ("src", "flows", "tasks", "tests") for path in (ROOT / folder).rglob("*.py")]
    absent = {name for name in re.findall(r"`([\w/]+\.py)`", page) if not any(f.endswith(f"/{name}") for f in files)}
    assert absent <= set(re.findall(r"^Write `(.*?)`", page, re.MULTILINE))


@pytest.mark.parametrize(("losses", "verdict"), [([2, 0.4], "pass"), ([0.4, 0.6], "fail"), ([], "inconclusive")])
def test_the_example_of_a_gate_judges(losses, verdict):
    Path("final_loss.py").write_text(blocks("architecture", "python", "Adding a gate")[0])
    gate = runpy.run_path("final_loss.py")["FINAL_LOSS"]
    frame = pd.DataFrame({"value": losses}).assign(run="candidate", metric="loss")
    histories = Histories(runs=None, frame=frame, seeds={}, unread={})
    assert gate.judge(histories, gate.options(max=0.5)).verdict == verdict


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page}-{number}")
        for page in PAGES
        for number, text in enumerate(blocks(page, "yaml"))
        if page != "ci" and not text.startswith("definitions:")  # GitHub's file, and Prefect's
    ],
)
def test_a_suite_or_a_part_of_one_loads(text):
    keys = yaml.safe_load(text).keys()
    if "cases" not in keys:
        part = text if keys <= SuiteFile.model_fields.keys() else textwrap.indent(text, "    ")
        text = "cases:\n  - name: example\n" + "    script: train.py\n" * ("command" not in keys)
        text += "    checks: {steps: {}}\n" * ("checks" not in keys) + part
    Path("suite.yaml").write_text(text)
    assert load_suite("suite.yaml").cases


@pytest.mark.parametrize(
    ("page", "section", "prints"),
    [
        ("histories", None, "val_accuracy"),
        pytest.param("python", "In a training script", "{'encoder/loss': 0.5}", marks=pytest.mark.slow),
    ],
)
def test_python_runs(page, section, prints):
    for command in commands(page):
        if command.startswith("printf"):
            run(command, shell=True)
    done = run([sys.executable, "-c", "\n".join(blocks(page, "python", section))])
    assert done.returncode == 0, done.stderr
    assert prints in done.stdout


@pytest.mark.slow
def test_the_tests_pass():
    Path("test_manual.py").write_text("\n".join(blocks("python", "python", "In pytest")))
    assert "4 passed" in run([sys.executable, "-m", "pytest", "test_manual.py"]).stdout


@pytest.mark.parametrize(
    "page",
    [
        "histories",
        pytest.param("check", marks=pytest.mark.slow),
        *(pytest.param(page, marks=pytest.mark.exhaustive) for page in ("README", "suites", "operations", "baselines")),
    ],
)
def test_commands_run(page):
    if page == "baselines":
        Path("suite.yaml").write_text(blocks(page, "yaml")[0])
    assert commands(page)
    for command in commands(page):
        done = run(command, shell=True)
        print(f"$ {command}\n{done.stdout}{done.stderr}")
        if page == "baselines" and command.startswith("instep run"):  # the speed's verdict depends on the machine
            assert f"{'INCONCLUSIVE' if 'inconclusive' in command else 'PASS'}  convnet, accuracy" in done.stdout
        else:
            assert done.returncode == 0
        assert "Traceback" not in done.stderr
