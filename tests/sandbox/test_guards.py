"""Each guard by itself, through the real command, as root and as a user without privileges."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from instep.errors import InputError
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner, broken
from instep.records.guarding import Guarding
from instep.records.setups import Setup
from instep.records.store import CaseFolder

WRITES = Path(__file__).parents[3] / "shared/scripts/operations/writes.py"
AS_IF_THE_KERNEL_LACKED = Path(__file__).with_name("without_guards.py")
NOBODY = 65534
COMPILED_WRITE = "import ctypes, sys; sys.exit(None if ctypes.CDLL(None).creat(b'model', 0o644) > 0 else {!r})"


def train(folder, *command, guard):
    with LocalEngine().provision(1, cpu=True) as allocation:
        runner = Runner(allocation, CaseFolder(folder.parent / "case"))
        return runner, runner.train("candidate", Setup(command=command, cwd=folder, ranks=1, guard=guard))


@pytest.fixture
def as_nobody():
    """A folder of that user's, and what starts a command as them."""
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The interpreter may lie in root's home. In a namespace of its own, that gives way to an open folder.
        closed = next((path for path in Path(sys.base_prefix).parents if not path.stat().st_mode & 1), None)
        opened = f"""set -e; mkdir {name}/python; mount --bind {sys.base_prefix} {name}/python
            mount -t tmpfs -o mode=755 none {closed}; mkdir -p {sys.base_prefix}
            mount --move {name}/python {sys.base_prefix}; rmdir {name}/python; """
        become = (
            f'chown -R {NOBODY}:{NOBODY} {name}; exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"'
        )
        yield folder, ["unshare", "--mount", "sh", "-c", opened * bool(closed) + become, "sh"]


def check(folder, *words, before=(), **env):
    env = {**os.environ, "HOME": str(folder.parent), "INSTEP_HOME": str(folder.parent / "instep"), **env}
    command = [*before, sys.executable, "-m", "instep", "check", "--cpu", *words]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.skipif(not WRITES.exists(), reason="needs the shared scripts")
@pytest.mark.parametrize(
    ("guard", "user"),
    [
        ("mount", "nobody"),
        ("landlock", "nobody"),
        pytest.param("mount", "self", marks=pytest.mark.exhaustive),
        pytest.param("landlock", "self", marks=pytest.mark.exhaustive),
    ],
)
def test_no_way_of_writing_changes_a_file(request, tmp_path, guard, user):
    base, before = request.getfixturevalue("as_nobody") if user == "nobody" else (tmp_path, ())
    (folder := base / "project").mkdir()
    shutil.copy(WRITES, folder)
    subprocess.run([sys.executable, "writes.py", "make"], cwd=folder, check=True)
    done = check(folder, "--guard", guard, "--steps", "5", "writes.py", before=before)
    assert done.returncode == 0, done.stdout + done.stderr
    changed = subprocess.check_output([sys.executable, "writes.py", "diff"], cwd=folder, text=True)
    assert changed.strip() == "0 of 57 changed:"
    log = next(base.glob("instep/**/steps-candidate/rank-0.log")).read_text()
    trials = [line for line in log.splitlines() if line.startswith("TRIAL")]
    refused = [line for line in trials if "BROKE" in line and "interfile" not in line]  # HDF5's own refusal
    assert len(trials) == 57 and (refused == []) == (guard == "mount")
    assert ("guard refused a write" in done.stdout) == (guard == "landlock")


@pytest.mark.parametrize("guard", ["mount", "landlock"])
def test_a_shell_script_works_for_a_user_without_privileges(as_nobody, guard):
    base, before = as_nobody
    (base / "project/out").mkdir(parents=True)
    (base / "project/out/best").write_text("mine")
    (base / "project/log.txt").write_text("mine")
    script = """rm -rf out; mkdir -p out; echo junk > log.txt; echo junk > out/last
        python -c "import os; assert os.listdir('out') == ['last'] and open('log.txt').read() != 'mine'" """
    done = check(base / "project", "--guard", guard, "--", "bash", "-ec", script, before=before)
    assert "(nothing-learned)" in done.stdout, done.stdout + done.stderr
    assert {path.name: path.read_text() for path in (base / "project").rglob("*") if path.is_file()} == {
        "best": "mine",
        "log.txt": "mine",
    }


@pytest.mark.parametrize(("guard", "content"), [("mount", "mine"), ("landlock", "mine"), ("none", "")])
def test_compiled_code_and_python_without_the_probe_are_held(project, guard, content):
    project.add({"model": "mine"})
    train(project.root, sys.executable, "-I", "-c", COMPILED_WRITE.format("no"), guard=guard)
    assert (project.root / "model").read_text() == content


def test_a_refused_write_is_reported_and_not_blamed_on_the_script(project):
    code = COMPILED_WRITE.format("Error: attempt to write a readonly database")
    _, training = train(project.root, sys.executable, "-c", code, guard="landlock")
    result = broken("steps", "candidate", training)
    assert (result.verdict, result.findings[0].cause) == ("inconclusive", "write-refused")
    assert str(project.root / "model") in result.findings[0].message and "{output}" in result.findings[0].message


def test_a_scripts_own_crash_stays_its_own_and_the_refusal_is_remarked(project):
    runner, training = train(project.root, sys.executable, "-c", COMPILED_WRITE.format("KeyError"), guard="landlock")
    assert training.status == "crashed" and str(project.root / "model") in runner.remarks[0]


def test_a_program_that_misses_a_written_file_is_not_blamed(project):
    _, training = train(project.root, "sh", "-c", "echo 1 > log.txt; head log.txt", guard="landlock")
    assert training.status == "refused" and str(project.root / "log.txt") in training.message


def test_a_folder_with_a_mount_inside_is_guarded(as_nobody):
    base, before = as_nobody
    (base / "project/data").mkdir(parents=True)
    (base / "project/log.txt").write_text("mine")
    mounted = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {base}/project/data; exec "$@"', "sh", *before]
    line = "echo 1 > log.txt; echo 2 > data/new; cat log.txt data/new | wc -l | grep 2"
    done = check(base / "project", "--guard", "mount", "--", "sh", "-ec", line, before=mounted)
    assert "(nothing-learned)" in done.stdout, done.stdout + done.stderr
    assert (base / "project/log.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("lacking", "options", "guard"),
    [("namespaces", (), "landlock"), ("both", (), None), ("both", ("--guard", "none"), "none")],
)
def test_the_next_guard_is_taken_and_none_only_by_consent(project, lacking, options, guard):
    before = [sys.executable, AS_IF_THE_KERNEL_LACKED, lacking]
    line = "cp {output}/../work/guarding.json {output}"
    done = check(project.root, *options, "--", "sh", "-c", line, before=before)
    started = [json.loads(path.read_text())["guard"] for path in project.base.glob("instep/**/output/guarding.json")]
    assert set(started) == ({guard} if guard else set())
    assert (done.returncode == 2 and "--guard none" in done.stderr) == (guard is None)


def test_the_guard_is_the_mount_where_it_can_be_had(project, monkeypatch):
    assert Guarding.read(train(project.root, "true", guard="auto")[1].files).guard == "mount"
    monkeypatch.setenv("INSTEP_GUARD", "off")
    with pytest.raises(InputError, match="INSTEP_GUARD must be one of"):
        Setup(cwd=project.root, ranks=1)
