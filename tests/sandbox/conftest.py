import json
import os
import subprocess
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path

import pytest

from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.probe import boot
from instep.records.plan import Plan
from instep.records.setups import Setup
from instep.records.store import CaseFolder
from instep.records.trace import read_rank

# test_writes.py needs the standard library alone, so it can be tried under any version that users train with.
PYTHON = os.environ.get("INSTEP_TEST_PYTHON", sys.executable)

# The recorder writes nothing until a process declares itself a rank.
AS_A_RANK = """
import atexit
from instep.probe import recorder as _recorder
atexit.register(lambda: _recorder.current().header or _recorder.current().open(
    rank=0, world=1, framework="torch", device="cpu", backend=""))
"""


class Project:
    """A user's folder, and scripts that run in it under the probe."""

    def __init__(self, base):
        self.base, self.root, self.trainings = base, base / "project", 0
        self.root.mkdir()

    def add(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(content)

    def state(self):
        def describe(path):
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            return content, status.st_mode, status.st_mtime_ns if path.is_file() else None

        return {str(path.relative_to(self.root)): describe(path) for path in self.root.rglob("*")}

    def environment(self, **options):
        self.trainings += 1
        folder, temporary = self.base / f"training-{self.trainings}", self.base / f"tmp-{self.trainings}"
        self.plan = Plan(folder=str(folder), temporary=str(temporary), **options)
        self.plan.files.work.mkdir(parents=True)
        temporary.mkdir()
        self.plan.files.plan.write_text(json.dumps(asdict(self.plan)))
        path = os.pathsep.join(filter(None, [str(Path(boot.__file__).parent), os.environ.get("PYTHONPATH")]))
        probe = {"INSTEP_PLAN": str(self.plan.files.plan), "PYTHONPATH": path}
        return {**os.environ, **probe, "TMPDIR": str(temporary), "HOME": str(self.base / "home")}

    def run(self, code, env=None, **options):
        environment = {**self.environment(**options), **(env or {})}
        script = self.base / "script.py"
        script.write_text(AS_A_RANK + textwrap.dedent(code))
        done = subprocess.run(
            [PYTHON, script], cwd=self.root, env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run_harmlessly(self, code, **options):
        before = self.state()
        output = self.run(code, **options)
        assert self.state() == before
        return output

    def written(self, name):
        return self.plan.files.as_written(self.root / name)

    @property
    def trace(self):
        return read_rank(self.plan.files.trace(0))


@pytest.fixture
def train(tmp_path):
    """Runs a script's text on CPU ranks, as a full run does."""

    def run(code, ranks=2, **options):
        script = tmp_path / "train.py"
        script.write_text(textwrap.dedent(code))
        with LocalEngine().provision(ranks, cpu=True) as allocation:
            setup = Setup(script=script, cwd=tmp_path, ranks=ranks, timeout=900, **options)
            return Runner(allocation, CaseFolder(tmp_path / "case")).train("candidate", setup)

    return run


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
