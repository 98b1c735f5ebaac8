from pathlib import Path

import pytest

from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.results import Result
from instep.records.setups import Setup
from instep.records.store import CaseFolder
from instep.render.terminal import as_text


@pytest.fixture
def allocation():
    with LocalEngine().provision(4, cpu=True) as held:
        yield held


@pytest.fixture
def run(tmp_path, allocation):
    def run(check, words, script="resumable.py", ranks=2, max_steps=None, on=None, **options):
        (cwd := tmp_path / f"project-{check.__name__}").mkdir()
        script = Path(__file__).parent / script
        setup = Setup(script=script, args=tuple(words.split()), cwd=cwd, ranks=ranks, max_steps=max_steps, timeout=300)
        options |= {"ranks": on} if on else {}
        result = check(Runner(allocation, CaseFolder(tmp_path / "case")), setup, **options)
        print(as_text(Result(checks=[result])))
        assert not list(cwd.iterdir())
        run.result = result
        return " ".join([result.verdict, *(finding.cause for finding in result.findings)])

    return run
