"""In real containers, from an image that has Python 3.10 and no instep."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import gpu_kit
import psutil
import pytest
from suite_kit import processes_with, until

from instep.cli import main
from instep.errors import MachineError
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.containers import Container
from instep.records.guarding import Guarding
from instep.records.setups import Setup
from instep.records.store import CaseFolder

pytestmark = pytest.mark.slow

WRITES = """
import ctypes, os, sys
ctypes.CDLL(None).creat(b"model", 0o644)
assert not os.system("rm data")
print(sys.version[:4], os.environ["TOKEN"][::-1], os.path.exists("/opt/torch"), os.environ["PATH"].count("/opt/torch"))
"""
LINGERS = """
import subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", sys.argv[1]], start_new_session=True, env={})
time.sleep(600)
"""
# Podman's defaults ask for more than a nested machine may have, and its store is the user's own.
PODMAN = '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n[engine]\nruntime = "runc"\n'
STORAGE = '[storage]\ndriver = "vfs"\ngraphroot = "{0}/graph"\nrunroot = "{0}/run"\n'


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    folder = tmp_path_factory.mktemp("p")
    (folder / "containers.conf").write_text(PODMAN)
    (folder / "storage.conf").write_text(STORAGE.format(folder))
    return {"CONTAINERS_CONF": str(folder / "containers.conf"), "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf")}


@pytest.fixture(params=["apptainer", "podman"])
def container(request, image, podman, monkeypatch):
    if request.param == "apptainer":
        yield Container(str(image), options=("--userns",))
        return
    for name, value in podman.items():
        monkeypatch.setenv(name, value)
    trial = ["podman", "run", "--rm", "--network=host", "--rootfs", image, "/bin/sh", "-c", ":"]
    if not shutil.which("podman") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("Podman starts no container here")
    yield Container(str(image), "podman", options=("--rootfs", "--env=PATH=/opt/torch/bin:/bin"))
    until(lambda: not subprocess.check_output(["podman", "ps", "--all", "--quiet"]), 30)


def script(folder, code, container, **more):
    (folder / "train.py").write_text(code)
    return Setup(script=folder / "train.py", cwd=folder, ranks=1, container=container, timeout=300, **more)


def words_for(container):
    runtime = [f"--container-runtime={container.runtime}"] * bool(container.runtime)
    return [f"--container={container.image}", f"--container-options={' '.join(container.options)}", *runtime]


@pytest.mark.parametrize("guard", ["auto", "landlock"])
def test_the_ranks_have_the_images_python_and_their_secrets_and_change_no_file(tmp_path, container, guard):
    for name in ("model", "data"):
        (tmp_path / name).write_text("mine")
    setup = script(tmp_path, WRITES, container, secrets={"TOKEN": "hunter2"}, guard=guard)
    with LocalEngine().provision(1, cpu=True) as allocation:
        training = Runner(allocation, CaseFolder(tmp_path / "case")).train("candidate", setup)
    assert training.files.log(0).read_text() == "3.10 2retnuh True 1\n"
    assert Guarding.read(training.files).guard in ("mount", "landlock")
    assert (tmp_path / "model").read_text() == (tmp_path / "data").read_text() == "mine"


def test_a_fault_is_named_in_a_command_that_the_image_has(container, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(gpu_kit.SCRIPT, tmp_path)
    command = ["python", "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py", "--bypass"]
    assert main(["check", "--cpu", "--ranks=2", "--steps=2", *words_for(container), "--", *command]) == 1
    printed = capsys.readouterr().out
    assert "gradients-not-synced" in printed and "logits = (net if" in printed


@pytest.mark.parametrize("victim", ["instep", "contained.py", "supervisor.py"])
def test_nothing_outlives_a_kill(tmp_path, container, victim):
    (tmp_path / "train.py").write_text(LINGERS)
    mark = os.urandom(8).hex()
    command = [sys.executable, "-m", "instep", "check", "--cpu", "--ranks=2", *words_for(container), "train.py", mark]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as instep:
        try:
            until(lambda: len(processes_with(mark)) == 7)  # instep, and three ranks with their daemons
            ranks = [each for each in processes_with(mark) if each.pid != instep.pid and "-c" not in each.cmdline()]
            own = psutil.Process(instep.pid)
            chosen = {"instep": [own], "contained.py": own.children(), "supervisor.py": {r.parent() for r in ranks}}
            assert all(victim in " ".join(each.cmdline()) for each in chosen[victim])
            for process in chosen[victim]:
                process.kill()
            instep.wait(120)
        finally:
            instep.kill()
    until(lambda: not processes_with(mark), 60)


def test_an_image_without_the_interpreter_is_told_in_the_runtimes_words(tmp_path, container):
    setup = replace(script(tmp_path, "", container), python="python2")
    with LocalEngine().provision(1, cpu=True) as allocation, pytest.raises(MachineError) as raised:
        Runner(allocation, CaseFolder(tmp_path / "case")).train("candidate", setup)
    assert str(raised.value).count("python2") > 1 and "could not run python2 in" in str(raised.value)
