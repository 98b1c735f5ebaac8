from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from instep.errors import MachineError
from instep.launch.engines import slurm_node
from instep.launch.engines.slurm import SlurmEngine
from instep.launch.engines.slurm_batch import BatchJob, Status
from instep.launch.engines.slurm_mailbox import Key, Mailbox, seal
from instep.launch.engines.slurm_options import SlurmOptions


@pytest.mark.parametrize(
    ("options", "ranks", "expected"),
    [
        ({}, 4, [4]),
        ({"nodes": 2}, 5, [3, 2]),
        ({"nodes": 4}, 2, [1, 1]),
        ({"gpus_per_node": 8}, 20, [7, 7, 6]),
        ({"gpus_per_node": 1, "nodes": 1, "cpu": True}, 2, [2]),
    ],
)
def test_ranks_are_spread_evenly(options, ranks, expected):
    assert SlurmOptions(**options).spread(ranks) == expected


def test_too_few_gpus_are_refused_before_submitting():
    with pytest.raises(MachineError, match="5 ranks need 5 GPUs, and the engine asks Slurm for 2 x 2"):
        SlurmOptions(nodes=2, gpus_per_node=2).spread(5)


@pytest.mark.parametrize(
    "given",
    [
        {"mem_per_cpu": "1G", "exclusive": "true", "contiguous": "false"},
        ["--mem-per-cpu=1G", "--exclusive"],
        "--mem-per-cpu=1G --exclusive",
    ],
)
def test_extra_options_come_in_any_usual_form(given):
    assert SlurmOptions(sbatch=given).sbatch == ("--mem-per-cpu=1G", "--exclusive")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sbatch": ["-N", "2"]}, "must be a long option"),
        ({"sbatch": {"nodes": 2}}, "Set the engine's `nodes`"),
        ({"srun": ["--output=x"]}, "Leave it out"),
        ({"partition": "a\nb"}, "single line"),
        ({"time": "2h"}, "Give minutes"),
        ({"gpu_type": "a100"}, "Set `gpus_per_node`"),
    ],
)
def test_bad_options_say_how_to_mend_them(options, words):
    with pytest.raises(ValidationError, match=words):
        SlurmOptions(**options)


def test_a_machine_without_slurm_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MachineError, match="sbatch is not on PATH"), SlurmEngine(SlurmOptions()).provision(2):
        pass


def test_only_its_node_can_read_an_order():
    node = Key()
    sealed = seal({"TOKEN": "hunter2"}, node.public)
    assert node.unseal(sealed) == {"TOKEN": "hunter2"} and "hunter2" not in str(sealed)
    with pytest.raises(ValueError):
        Key().unseal(sealed)


def test_a_job_that_waits_for_drained_nodes_is_not_given_up():
    engine, job = SlurmEngine(SlurmOptions()), BatchJob("7", None)
    engine._give_up_if_due(job, Status("PENDING", "PartitionNodeLimit"), 10)
    with pytest.raises(MachineError, match="never start"):
        engine._give_up_if_due(job, Status("PENDING", "PartitionTimeLimit"), 10)


def test_a_node_that_was_suspended_goes_on_until_instep_is_really_silent(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)

    def suspended(_):
        clock.now += 1000
        if clock.now <= 3000:
            Mailbox(tmp_path).post("heartbeat", clock.now)

    monkeypatch.setattr(slurm_node, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=suspended))
    monkeypatch.setattr(slurm_node.signal, "signal", lambda *_: None)
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    with pytest.raises(SystemExit, match="No word from instep"):
        slurm_node.serve(str(tmp_path))
    assert clock.now == 4000
