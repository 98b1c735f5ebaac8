"""A home folder on NFS, whose rules on locks and replaced files are acted out here."""

import errno
import fcntl
import json
import os
from pathlib import Path

import pytest

from instep.launch.engines.local import LocalEngine
from instep.launch.watch import Watch
from instep.records.folders import TrainingFolder, write_whole


@pytest.fixture
def nfs_locks(monkeypatch):
    """flock(2): there, an exclusive lock needs a file that is open for writing."""
    flock = fcntl.flock

    def as_on_nfs(file, operation):
        if operation & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)


def test_a_speed_case_gets_the_machine_to_itself(nfs_locks):
    with LocalEngine().provision(1, cpu=True, alone=True) as allocation:
        assert allocation.devices.kind == "cpu"


def test_a_run_on_another_machine_is_not_waited_for(monkeypatch):
    with LocalEngine().provision(1, cpu=True, alone=True):
        monkeypatch.setattr("socket.gethostname", lambda: "another")
        with LocalEngine(cancelled=lambda: True).provision(1, cpu=True, alone=True) as allocation:
            assert allocation.devices.kind == "cpu"


@pytest.mark.parametrize("code", [errno.ESTALE, errno.ENOENT])
def test_a_heartbeat_that_is_being_replaced_is_skipped(tmp_path, monkeypatch, code):
    files, read = TrainingFolder(tmp_path), Path.read_bytes
    for rank in range(2):
        beat = {"steps": 3 + rank, "world": 2, "where": "", "waiting_since": None, "patience": 1}
        write_whole(files.message("heartbeat", rank), json.dumps(beat))

    def replaced_meanwhile(path):
        if path == files.message("heartbeat", 0):
            raise OSError(code, os.strerror(code))
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", replaced_meanwhile)
    watch = Watch(files, 2)
    assert (watch.poll(wait_for_exit=False), watch.steps) == (None, 4)
