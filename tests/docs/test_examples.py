"""The manual's examples, as a reader would paste them into a project with a train.py."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from instep.suite.load import load_suite
from instep.suite.models import SuiteFile

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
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
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page}-{number}")
        for page in PAGES
        for number, text in enumerate(blocks(page, "yaml"))
        if not text.startswith("definitions:")  # Prefect's file
    ],
)
def test_a_suite_or_a_part_of_one_loads(text):
    keys = yaml.safe_load(text).keys()
    if "cases" not in keys:
        part = text if keys <= SuiteFile.model_fields.keys() else textwrap.indent(text, "    ")
        text = "cases:\n  - script: train.py\n" + "    checks: {steps: {}}\n" * ("checks" not in keys) + part
    Path("suite.yaml").write_text(text)
    assert load_suite("suite.yaml").cases


@pytest.mark.parametrize(
    ("page", "prints"),
    [("histories", "val_accuracy"), pytest.param("library", "{'encoder/loss': 0.5}", marks=pytest.mark.slow)],
)
def test_python_runs(page, prints):
    for command in commands(page):
        if command.startswith("printf"):
            run(command, shell=True)
    done = run([sys.executable, "-c", "\n".join(blocks(page, "python"))])
    assert done.returncode == 0, done.stderr
    assert prints in done.stdout


@pytest.mark.slow
def test_the_tests_pass():
    Path("test_manual.py").write_text("\n".join(blocks("pytest", "python")))
    assert "4 passed" in run([sys.executable, "-m", "pytest", "test_manual.py"]).stdout


@pytest.mark.parametrize(
    "page",
    [
        "histories",
        *(pytest.param(page, marks=pytest.mark.slow) for page in ("check", "no-gpu")),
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
