"""The runtime that an image gets, and its command."""

import os

import pytest

from instep.cli import main
from instep.errors import MachineError
from instep.launch.engines import runtimes
from instep.records.containers import Container, image_at
from instep.suite.load import load_suite


@pytest.fixture
def installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)

    def install(*names):
        for name in names:
            (tmp_path / name).write_text("#!/bin/sh\n")
            (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("image", "present", "start", "named"),
    [
        ("/i/a.sif", "docker singularity", "singularity exec", "/i/a.sif"),
        ("/i/a.sqsh", "apptainer enroot", "enroot start", "/i/a.sqsh"),
        ("team/a:1", "apptainer docker podman", "docker run", "team/a:1"),
        ("docker://team/a:1", "podman", "podman run", "team/a:1"),
        ("team/a:1", "apptainer", "apptainer exec", "docker://team/a:1"),
        ("oras://host/a", "docker apptainer", "apptainer exec", "oras://host/a"),
    ],
)
def test_the_first_runtime_that_takes_the_image_gets_it(installed, tmp_path, image, present, start, named):
    installed(*present.split())
    container = Container(image, mounts=("/data",), options=("--own",))
    command = runtimes.command(container, ["python3", "-V"], tmp_path, gpus=False)
    assert command[:2] == start.split() and command[-1] == "-V"
    assert command.index("--own") < command.index(named) and any("/data" in word for word in command)


def test_docker_runs_no_entry_point_and_is_removed_by_name(installed, tmp_path, monkeypatch):
    installed("docker")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    command = runtimes.command(Container("a"), ["python3", "-V"], tmp_path, gpus=True)
    assert {"--entrypoint=python3", "--gpus=all", "--rm", f"--user=1000:{os.getegid()}"} <= set(command)
    (tmp_path / "docker").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked')
    runtimes.remove(Container("a"), tmp_path)
    assert (tmp_path / "asked").read_text() == f"rm --force {tmp_path.name}\n" and f"--name={tmp_path.name}" in command


def test_docker_never_runs_in_a_slurm_job(installed, tmp_path, monkeypatch):
    installed("docker")
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    with pytest.raises(MachineError, match=r"outside the Slurm job.*podman is not on PATH"):
        runtimes.command(Container("a"), ["python3"], tmp_path, gpus=True)


def test_a_folder_that_reads_as_two_mounts_is_refused(installed, tmp_path):
    installed("docker")
    with pytest.raises(MachineError, match="can't be mounted"):
        runtimes.command(Container("a", mounts=("/work/a:/etc",)), ["python3"], tmp_path, gpus=False)


def test_a_name_is_no_path_though_a_folder_is_called_so(tmp_path):
    (tmp_path / "train").mkdir()
    typed = ["train", "team/train:1", "a.sif", "./train", "docker://a.sif"]
    found = [image_at(each, tmp_path).replace(str(tmp_path), "HERE") for each in typed]
    assert found == ["train", "team/train:1", "HERE/a.sif", "HERE/train", "docker://a.sif"]


def test_a_suite_gives_each_side_its_image(tmp_path):
    (tmp_path / "suite.yaml").write_text("""
cases:
  - script: train.py
    container: {image: "train:{tag}", mounts: data, options: --env HF_TOKEN=hunter2hunter2}
    reference: {container: old.sif}
    matrix: {tag: [new]}
    checks: [steps]
""")
    (case,) = load_suite(tmp_path).cases
    assert (case.candidate.container.image, case.candidate.container.mounts) == ("train:new", (f"{tmp_path}/data",))
    assert case.reference.container == Container(f"{tmp_path}/old.sif")
    assert "hunter2" not in case.concealer.text("with hunter2hunter2") + repr(case.candidate)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--container=gone.sif"], 2, "gone.sif does not exist"),
        (["--container=--privileged"], 2, "is no image"),
        (["--container=a", "--container-mount=/tmp:/data"], 2, "A mount is one path"),
        (["--container-mount=/tmp"], 2, "give --container IMAGE"),
        (["--container=a"], 4, "No runtime here can start a: docker is not on PATH"),
    ],
)
def test_a_container_that_can_not_start_is_told(installed, tmp_path, monkeypatch, capsys, options, status, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert main(["check", *options, "train.py"]) == status
    assert words in "".join(capsys.readouterr())
