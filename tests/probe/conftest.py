import pytest

from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.setups import Setup
from instep.records.store import CaseFolder


@pytest.fixture
def train(tmp_path):
    """Runs a script on CPU ranks under a plan, started as the commands start it."""

    def run(script, plan, *args, ranks=1, **options):
        with LocalEngine().provision(ranks, cpu=True) as allocation:
            setup = Setup(script=script, args=args, cwd=tmp_path, ranks=ranks, timeout=900, **options)
            training = Runner(allocation, CaseFolder(tmp_path / "case")).train("candidate", setup, plan)
        assert training.ok, f"{training.message}\n{training.log}"
        return training

    return run
