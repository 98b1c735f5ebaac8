"""The command with which each container runtime starts a program, on this node."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from instep.errors import MachineError
from instep.records.containers import Container, Runtime

_APPTAINERS: tuple[Runtime, ...] = ("apptainer", "singularity")
_ROCM = "/dev/kfd"


def command(container: Container, program: list[str], temporary: Path, *, gpus: bool) -> list[str]:
    """The program keeps the command's input. No image's entry point runs, as it may start a real training."""
    runtime = _choose(container)
    mounts = [*container.mounts, str(temporary)]
    if odd := next((path for path in mounts if {":", ",", '"'} & {*path}), None):
        raise MachineError(f"{odd} can't be mounted, as runtimes take `:`, `,` and `\"` for syntax. Rename or move it.")
    if runtime in _APPTAINERS:
        image = container.image if container.is_on_disk or "://" in container.image else f"docker://{container.image}"
        devices = ["--rocm" if os.path.exists(_ROCM) else "--nv"] * gpus
        binds = [f"--bind={path}" for path in mounts]
        return [runtime, "exec", *devices, *binds, *container.options, image, *program]
    image = container.image.removeprefix("docker://")
    if runtime == "pyxis":
        step = [
            "--overlap",
            "--nodes=1",
            "--ntasks=1",
            f"--nodelist={os.environ['SLURMD_NODENAME']}",
            "--cpu-bind=none",
        ]
        binds = ["--container-mounts=" + ",".join(f"{path}:{path}" for path in mounts)]
        own = [f"--container-image={image}", "--no-container-entrypoint", *binds]
        return ["srun", *step, *own, *container.options, *program]
    if runtime == "enroot":
        (start := temporary / "rc").write_text('exec "$@"\n')
        binds = [word for path in mounts for word in ("--mount", f"{path}:{path}")]
        return [runtime, "start", "--rc", str(start), *binds, *container.options, image, *program]
    own = [*_of_an_engine(runtime, mounts, temporary, gpus=gpus), *container.options]
    return [runtime, "run", "--rm", "--interactive", *own, f"--entrypoint={program[0]}", image, *program[1:]]


def remove(container: Container, temporary: Path) -> None:
    """After its command has been killed: Docker's container is no descendant of that, and Podman keeps a record."""
    with contextlib.suppress(MachineError):
        if (runtime := _choose(container)) in ("docker", "podman"):
            subprocess.run([runtime, "rm", "--force", temporary.name], capture_output=True, stdin=subprocess.DEVNULL)


def _of_an_engine(runtime: Runtime, mounts: list[str], temporary: Path, *, gpus: bool) -> list[str]:
    options = [f"--name={temporary.name}", "--network=host", "--ipc=host", "--security-opt=label=disable"]
    if user := os.geteuid():  # files in the run's folder must be the user's. The image may know no such user
        options += ["--userns=keep-id" if runtime == "podman" else f"--user={user}:{os.getegid()}"]
        options += [f"--env=HOME={temporary}", f"--env=USER={os.environ.get('USER') or user}"]
    if os.path.isdir(cache := os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")):
        options += [f"--volume={cache}:/var/cache/user", "--env=XDG_CACHE_HOME=/var/cache/user"]
    if gpus and os.path.exists(_ROCM):
        options += [f"--device={_ROCM}", "--device=/dev/dri", f"--group-add={os.stat(_ROCM).st_gid}"]
    elif gpus:
        options += ["--gpus=all" if runtime == "docker" else "--device=nvidia.com/gpu=all"]
    return [*options, *(f"--volume={path}:{path}" for path in mounts)]


def _choose(container: Container) -> Runtime:
    fitting = (container.runtime,) if container.runtime else _fitting(container)
    obstacles = []
    for runtime in fitting:
        if not (obstacle := _obstacle(runtime)):
            return runtime
        obstacles.append(obstacle)
    raise MachineError(
        f"No runtime here can start {container.image}: {'; '.join(obstacles)}. Install or load one, or name another."
    )


def _fitting(container: Container) -> tuple[Runtime, ...]:
    image = container.image
    if image.endswith((".sqsh", ".squashfs")):
        return "pyxis", "enroot"
    if container.is_on_disk or "://" in image.removeprefix("docker://"):
        return _APPTAINERS
    return ("pyxis",) if "#" in image else ("docker", "podman", "pyxis", *_APPTAINERS)


def _obstacle(runtime: Runtime) -> str:
    in_a_job = "SLURMD_NODENAME" in os.environ
    if runtime == "pyxis":
        if not (in_a_job and shutil.which("srun")):
            return "Pyxis works only within a Slurm job"
        usage = subprocess.run(["srun", "--help"], capture_output=True, stdin=subprocess.DEVNULL).stdout
        return "" if b"--container-image" in usage else "this Slurm lacks Pyxis"
    if not shutil.which(runtime):
        return f"{runtime} is not on PATH"
    if runtime == "docker" and in_a_job:
        return "Docker's daemon would run the ranks outside the Slurm job, on GPUs that may be others'"
    return ""
