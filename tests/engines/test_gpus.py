"""What GPUs make of a training, acted out on files and on a stand-in for torch.cuda."""

import json
import signal
import sys
from types import SimpleNamespace

import pytest

from instep.launch.watch import Watch
from instep.library import gpus
from instep.records.folders import TrainingFolder, write_whole
from instep.records.messages import Heartbeat

TIMED_OUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8, OpType=ALLREDUCE)\n"


def aborted(folder, log, waiting):
    files = TrainingFolder(folder)
    for rank, since in enumerate(waiting):
        beat = Heartbeat(1, 3, 2, f"train.py:{10 + rank}", since, 25)
        write_whole(files.heartbeats_of_node(rank), json.dumps({rank: vars(beat)}))
    write_whole(files.message("exit", 0), json.dumps({"code": -signal.SIGABRT, "time": 1.0}))
    files.log(0).write_text(log + "frame\n" * 60)
    watch = Watch(files, 2)
    while (ending := watch.poll(wait_for_exit=False)) is None:
        pass
    return ending


def test_ranks_that_all_waited_until_nccl_gave_up_have_diverged(tmp_path):
    ending = aborted(tmp_path, TIMED_OUT, [5.0, 6.0])
    assert ending.status == "diverged"
    assert "rank 1, after 3 steps, stands at train.py:11" in ending.log


def test_a_rank_that_was_only_slow_has_not(tmp_path):
    ending = aborted(tmp_path, TIMED_OUT, [5.0, None])
    assert (ending.status, "waited too long for rank 1" in ending.message) == ("crashed", True)


def test_another_abort_stays_one(tmp_path):
    assert aborted(tmp_path, "", [5.0, 6.0]).message == "Rank 0 was ended by SIGABRT."


@pytest.mark.parametrize(
    ("current", "used", "own"), [(0, [0, 0, 900], 2), (0, [8, 900, 0], 1), (1, [900, 0, 0], 1), (0, [0, 0, 0], 0)]
)
def test_a_ranks_gpu_is_the_one_that_it_chose_or_else_filled(monkeypatch, current, used, own):
    cuda = SimpleNamespace(current_device=lambda: current, device_count=lambda: 3, memory_allocated=used.__getitem__)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, device=lambda *device: device))
    monkeypatch.setattr(gpus, "_found", [])
    assert gpus.own_gpu() == ("cuda", own)
