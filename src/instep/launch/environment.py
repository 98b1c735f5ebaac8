"""The processes of a training, with the environment that torchrun would give them."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from instep.errors import MachineError
from instep.launch.engines import hardware
from instep.launch.engines.base import Allocation, Process, Slot
from instep.launch.software import interpreter, programs_folder
from instep.probe import boot
from instep.records.plan import PLAN_VARIABLE, RANKS_HERE_VARIABLE, Plan
from instep.records.secret_rules import SERVER_PASSWORDS
from instep.records.setups import Setup

# Whether glibc hands freed tensors back to the kernel in every step is a launch's luck, and moves a step by up to 20%.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def processes(setup: Setup, plan: Plan, allocation: Allocation) -> list[Process]:
    slots = _slots(setup, plan, allocation)
    port = allocation.free_port(slots[0].node)
    counts = Counter(slot.node for slot in slots)
    places = {node: place for place, node in enumerate(counts)}
    address = "127.0.0.1" if len(counts) == 1 else slots[0].host
    fields = {"ranks": setup.ranks, "port": port, "output": plan.files.output, "seed": setup.seed}
    fields |= {"nodes": len(counts), "master_addr": address}
    fields |= {f"secret:{name}": value for name, value in setup.filled_secrets.items()}
    common = _common(setup, plan, allocation) | {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    if len(counts) == 1 and sys.platform == "linux":
        common |= {f"{library}_SOCKET_IFNAME": "lo" for library in ("GLOO", "NCCL", "TP")}
    search_paths = {
        "PYTHONPATH": [str(Path(boot.__file__).parent), *setup.python_path],
        "PATH": [*[str(plan.files.programs)] * bool(setup.command), programs_folder(setup)],
    }
    ahead = {name: os.pathsep.join(filter(None, folders)) for name, folders in search_paths.items()}

    started: list[Process] = []
    for node, count in counts.items():
        of_the_node = fields | {"node_rank": places[node], "ranks_per_node": count}
        argv = [_filled(word, of_the_node) for word in (*_program(setup), *setup.args)]
        own = {name: "" for name in SERVER_PASSWORDS if name in os.environ}
        own |= {name: _filled(value, of_the_node) for name, value in setup.env.items()} | setup.secrets
        own[PLAN_VARIABLE] = str(plan.files.plan)
        shown = [slot for slot in allocation.slots[: setup.ranks + plan.spare_devices] if slot.node == node]
        env = common | _visibility(shown)
        if plan.layout == "command":
            started.append(
                Process(len(started), node, argv, setup.cwd, env | own | {RANKS_HERE_VARIABLE: str(count)}, ahead)
            )
        for local in range(count if plan.layout == "ranks" else 0):
            rank = len(started)
            if allocation.devices.is_shared:
                # Each rank is a node with that one GPU. NCCL refuses two ranks on a GPU only within one host.
                place = _place(rank, setup.ranks, 0, 1, rank, setup.ranks, port) | {"NCCL_HOSTID": f"instep-{rank}"}
            else:
                place = _place(rank, setup.ranks, local, count, places[node], len(counts), port)
            started.append(Process(rank, node, argv, setup.cwd, env | place | own, ahead))
    return started


def _slots(setup: Setup, plan: Plan, allocation: Allocation) -> Sequence[Slot]:
    slots = allocation.slots[: setup.ranks]
    if plan.layout == "ranks" or setup.spans_nodes:
        return slots
    if plan.gpu and slots[-1].node != slots[0].node:
        raise MachineError(
            "This `command` runs on one node, and its ranks need several. Have it span them: torchrun --nnodes {nodes} "
            "--node-rank {node_rank} --nproc-per-node {ranks_per_node} --master-addr {master_addr} --master-port {port}"
        )
    return [slots[0]] * setup.ranks


def _filled(text: str, fields: dict[str, object]) -> str:
    for name, value in fields.items():
        text = text.replace(f"{{{name}}}", str(value))
    return text


def _common(setup: Setup, plan: Plan, allocation: Allocation) -> dict[str, str]:
    threads = _threads(setup, plan, allocation)
    common = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # or the sides would order their sets differently
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "TMPDIR": plan.temporary,
    }
    if threads > allocation.slots[0].threads:  # other cases may use these cores, and spinning threads would starve them
        common["OMP_WAIT_POLICY"] = os.environ.get("OMP_WAIT_POLICY", "PASSIVE")
    if plan.shifts and not plan.gpu:
        common |= {name: os.environ.get(name, value) for name, value in STEADY_HEAP.items()}
    if not plan.gpu:
        common["ACCELERATE_USE_CPU"] = "true"
    return common


def _visibility(slots: Sequence[Slot]) -> dict[str, str]:
    """HIP's own variable comes before CUDA's, and an empty one shows it every GPU."""
    gpus = list(dict.fromkeys(slot.gpu for slot in slots if slot.gpu))
    entries = ",".join(gpu.entry for gpu in gpus)
    if gpus and not gpus[0].rocm:
        return {"CUDA_VISIBLE_DEVICES": entries}
    return {"CUDA_VISIBLE_DEVICES": entries, "HIP_VISIBLE_DEVICES": entries or "-1"}


def _place(rank: int, world: int, local: int, neighbours: int, node: int, nodes: int, port: int) -> dict[str, str]:
    place = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": local,
        "GROUP_RANK": node,
        "WORLD_SIZE": world,
        "ROLE_WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": neighbours,
        "GROUP_WORLD_SIZE": nodes,
        "TORCHELASTIC_RUN_ID": f"instep-{port}",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in place.items()}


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
