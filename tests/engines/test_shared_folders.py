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
from instep.records.messages import Heartbeat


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


def test_a_file_system_without_locks_stops_no_run(monkeypatch):
    def lacking(file, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", lacking)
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
        beat = Heartbeat(1, 3 + rank, 2, "", None, 1)
        write_whole(files.heartbeats_of_node(rank), json.dumps({rank: vars(beat)}))

    def replaced_meanwhile(path):
        if path == files.heartbeats_of_node(0):
            raise OSError(code, os.strerror(code))
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", replaced_meanwhile)
    watch = Watch(files, 2)
    assert (watch.poll(wait_for_exit=False), watch.steps) == (None, 4)


def test_a_thousand_ranks_cost_a_file_a_node_and_each_end_is_read_once(tmp_path, monkeypatch):
    files, read, opened = TrainingFolder(tmp_path), Path.read_bytes, []
    for node in range(128):
        beats = {rank: vars(Heartbeat(1, 7, 1024, "", None, 1)) for rank in range(8 * node, 8 * node + 8)}
        write_whole(files.heartbeats_of_node(node), json.dumps(beats))
    for rank in range(1000):
        write_whole(files.message("exit", rank), json.dumps({"code": 0, "time": 1.0}))
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(path) or read(path))
    monkeypatch.setattr("instep.launch.inbox._HEARTBEAT_SECONDS", -1)
    watch = Watch(files, 1024)
    assert [watch.poll(wait_for_exit=False) for _ in range(3)] == [None] * 3
    assert (watch.steps, len(opened)) == (7, 1000 + 3 * 128)
