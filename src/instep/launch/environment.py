"""The processes of a training, with the environment that torchrun would give them."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from instep.errors import InputError
from instep.launch.engines import hardware
from instep.launch.engines.base import Allocation, Process
from instep.probe import boot
from instep.probe.sandbox.commands import guards
from instep.records.plan import PLAN_VARIABLE, Plan
from instep.records.secret_rules import SERVER_PASSWORDS
from instep.records.setups import Setup


def check_startable(setup: Setup) -> None:
    for name, value in setup.env.items():
        if not name or "=" in name or "\0" in name + value:
            shown = "=...".join([name.partition("=")[0], *[""] * ("=" in name)])  # what follows may be a secret
            raise InputError(
                f"{shown!r} can't be set: a variable needs a name without `=`, and holds no NUL character."
            )
    if not setup.cwd.is_dir():
        raise InputError(f"The working folder {setup.cwd} does not exist.")
    if setup.guard != "none" and setup.cwd.resolve().is_relative_to("/dev"):
        raise InputError(f"Writes under /dev can't be guarded, and {setup.cwd} lies there. Move the project.")
    if setup.script and not setup.script.is_file():
        problem = "is a folder; name the file in it" if setup.script.is_dir() else "does not exist; check its path"
        raise InputError(f"The script {setup.script} {problem}.")
    if setup.script and setup.script.suffix in (".sh", ".bash", ".ipynb"):
        raise InputError(
            f"{setup.script.name} is not a Python script. Give a launch command instead: `-- bash train.sh` "
            "after instep check's options, or `command:` in a suite."
        )
    if setup.python and not _find(setup.python, setup):
        raise InputError(f"The interpreter {setup.python} does not exist or is not executable; check its path.")
    if setup.command and not _find(setup.command[0], setup):
        program = setup.concealer.text(setup.command[0])  # it may be a whole line of shell
        raise InputError(f"The program {program} was not found or is not executable; check PATH or its path.")


def processes(setup: Setup, plan: Plan, allocation: Allocation) -> list[Process]:
    slots = allocation.slots[: setup.ranks]
    port = allocation.free_port(slots[0].node)
    fields = {"{ranks}": str(setup.ranks), "{port}": str(port), "{output}": str(plan.files.output)}
    fields["{seed}"] = str(setup.seed)
    fields |= {f"{{secret:{name}}}": value for name, value in setup.filled_secrets.items()}

    def fill(text: str) -> str:
        for placeholder, value in fields.items():
            text = text.replace(placeholder, value)
        return text

    own = {name: "" for name in SERVER_PASSWORDS if name in os.environ}
    own |= {name: fill(value) for name, value in setup.env.items()} | setup.secrets
    inherited_path = own.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    probe = {
        PLAN_VARIABLE: str(plan.files.plan),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(boot.__file__).parent), inherited_path])),
        "PATH": os.pathsep.join([guards(plan, _search_path(setup))] * bool(setup.command) + [_search_path(setup)]),
    }
    alone = len({slot.node for slot in slots}) == 1
    threads = _threads(setup, plan, allocation)
    common = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # or the sides would order their sets differently
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "TMPDIR": plan.temporary,
        "MASTER_ADDR": "127.0.0.1" if alone else slots[0].host,
        "MASTER_PORT": str(port),
    }
    if threads > slots[0].threads:  # other cases may be using these cores, and spinning threads would starve them
        common["OMP_WAIT_POLICY"] = os.environ.get("OMP_WAIT_POLICY", "PASSIVE")
    if not plan.gpu:
        common["ACCELERATE_USE_CPU"] = "true"
    if alone and sys.platform == "linux":
        common |= {f"{library}_SOCKET_IFNAME": "lo" for library in ("GLOO", "NCCL", "TP")}

    nodes = list(dict.fromkeys(slot.node for slot in slots))
    argv = [fill(word) for word in (*_program(setup), *setup.args)]
    started = []
    for rank, slot in enumerate(slots if plan.layout == "ranks" else slots[:1]):
        neighbours = [other for other in range(len(slots)) if slots[other].node == slot.node]
        visible = [
            other.gpu for other in allocation.slots[: len(slots) + plan.spare_devices] if other.node == slot.node
        ]
        env = {**common, "CUDA_VISIBLE_DEVICES": ",".join(filter(None, visible))}
        if plan.layout == "ranks":
            place = {
                "RANK": rank,
                "ROLE_RANK": rank,
                "LOCAL_RANK": neighbours.index(rank),
                "GROUP_RANK": nodes.index(slot.node),
                "WORLD_SIZE": len(slots),
                "ROLE_WORLD_SIZE": len(slots),
                "LOCAL_WORLD_SIZE": len(neighbours),
                "GROUP_WORLD_SIZE": len(nodes),
                "TORCHELASTIC_RUN_ID": f"instep-{port}",
                "TORCHELASTIC_RESTART_COUNT": 0,
                "TORCHELASTIC_MAX_RESTARTS": 0,
            }
            env |= {name: str(value) for name, value in place.items()}
        started.append(Process(rank, slot.node, argv, setup.cwd, {**env, **own, **probe}))
    return started


def _threads(setup: Setup, plan: Plan, allocation: Allocation) -> int:
    """A step check's reference takes over the candidate's cores.

    In a full run that would distort its speed, and in a replay it would round otherwise than a rank.
    """
    first, used = allocation.slots[0], allocation.slots[: setup.ranks]
    if (
        plan.gpu
        or not (plan.controls.pinned_weights and plan.is_reference)
        or plan.controls.replayed_tape
        or any(slot.node != first.node for slot in used)
    ):
        return first.threads
    at_hand = sum(slot.threads for slot in allocation.slots if slot.node == first.node)
    return max(first.threads, min(at_hand, hardware.cores()) // len(used))


def _program(setup: Setup) -> tuple[str, ...]:
    if setup.command:
        return setup.command
    return (interpreter(setup), "-m", setup.module) if setup.module else (interpreter(setup), str(setup.script))


def interpreter(setup: Setup) -> str:
    if setup.python is None:
        return _default_interpreter()
    return str(setup.cwd / setup.python) if os.sep in setup.python else shutil.which(setup.python) or setup.python


def _default_interpreter() -> str:
    """instep's own, unless that has no framework, as under pipx, and another environment is active."""
    active = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    others = (os.path.join(folder, "bin", "python") for folder in active if folder)
    has_framework = find_spec("torch") or find_spec("tensorflow")
    return sys.executable if has_framework else next(filter(os.path.exists, others), sys.executable)


def _search_path(setup: Setup) -> str:
    """A command's `python` and `torchrun` are those of the case's interpreter, whether or not it was activated."""
    return setup.env.get("PATH") or os.pathsep.join([os.path.dirname(interpreter(setup)), os.environ.get("PATH", "")])


def _find(program: str, setup: Setup) -> str | None:
    return shutil.which(str(setup.cwd / program) if os.sep in program else program, path=_search_path(setup))
