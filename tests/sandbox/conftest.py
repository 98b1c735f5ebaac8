import json
import os
import sys
import textwrap
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from instep.launch.engines.base import JobSpec, Process
from instep.launch.engines.local import LocalEngine, LocalJob
from instep.launch.kept import publish
from instep.launch.refusals import require_guard
from instep.launch.training import Runner
from instep.probe import boot
from instep.probe.sandbox.commands import guards
from instep.records.guarding import Guarding
from instep.records.plan import Plan
from instep.records.setups import Setup
from instep.records.store import CaseFolder
from instep.records.trace import read_rank

# test_writes.py needs the standard library alone, so it can be tried under any version that users train with.
PYTHON = os.environ.get("INSTEP_TEST_PYTHON", sys.executable)

# The recorder writes nothing until a process declares itself a rank.
AS_A_RANK = """
import atexit
from instep.probe.session import current_session as _session
atexit.register(lambda: _session().recorder.header or _session().open(
    rank=0, world=1, framework="torch", device="cpu", backend=""))
"""


class Project:
    """A user's folder, and scripts that run in it under the probe."""

    def __init__(self, base, guard="auto"):
        self.base, self.root, self.trainings = base, base / "project", 0
        self.guard = guard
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
        script = self.base / "script.py"
        script.write_text(AS_A_RANK + textwrap.dedent(code))
        return self.command([PYTHON, str(script)], env, **options)

    def command(self, argv, env=None, **options):
        """What it printed."""
        environment = {**self.environment(**options), **(env or {})}
        path = f"{Path(sys.executable).parent}:{environment['PATH']}"
        environment["PATH"] = f"{guards(self.plan, path)}:{path}"
        files, errors = self.plan.files, self.plan.files.root / "errors"
        process = Process(0, 0, ["sh", "-c", 'exec "$@" 2>"$0"', str(errors), *argv], self.root, environment)
        where = {"files": files, "temporary": Path(self.plan.temporary), "one_machine": True}
        job = LocalJob(JobSpec(processes=[process], guard=self.guard, trackers=self.plan.trackers, **where))
        try:
            while not (ended := files.messages("exit")):
                job.verify()
                require_guard(Guarding.read(files))
                time.sleep(0.02)
        finally:
            job.stop()
        publish(files)
        assert ended[0]["code"] == 0, files.log(0).read_text() + errors.read_text()
        return files.log(0).read_text()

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


@pytest.fixture(params=["mount", "landlock"])
def guarded(tmp_path, request):
    """A project under each guard in turn."""
    return Project(tmp_path, request.param)
