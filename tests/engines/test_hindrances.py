"""What `instep doctor` lists as in the way."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from instep.launch import hindrances
from instep.records.folders import TrainingFolder, write_whole
from instep.records.guarding import Guarding
from instep.records.messages import Proof


@pytest.mark.parametrize(
    ("torch", "shared_memory", "guard", "words"),
    [
        ("2.9.1", 2**33, "mount", []),
        ("2.99.0", 2**26, "landlock", ["newer than", "/dev/shm on n1 has 64 MiB", "Landlock"]),
        ("2.9.1", 2**33, "none", ["Without a guard"]),
    ],
)
def test_what_the_ranks_saw(tmp_path, torch, shared_memory, guard, words):
    files = TrainingFolder(tmp_path)
    write_whole(files.message("proof", 0), json.dumps(asdict(Proof("n1", {"torch": torch}, None, shared_memory))))
    Guarding(guard).write(files)
    found = hindrances.of_the_ranks(SimpleNamespace(files=files))
    assert all(word in line for word, line in zip(words, found, strict=True))


@pytest.mark.parametrize(
    ("free", "kind", "load", "words"),
    [(2**40, "ext4", 0.1, []), (2**30, "nfs4", 4000.0, ["1.0 GiB free", "lies on nfs4", "The load is 4000"])],
)
def test_what_this_machine_has(monkeypatch, free, kind, load, words):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint="/homes", fstype=kind)]
    monkeypatch.setenv("PREFECT_HOME", "/homes/me/.prefect")
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free))
    monkeypatch.setattr("os.getloadavg", lambda: [load])
    assert all(word in line for word, line in zip(words, hindrances.of_this_machine(trains_here=True), strict=True))
