"""Ranks on the nodes of a Slurm job. One job serves all the trainings of a case."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from instep import __version__
from instep.errors import MachineError
from instep.launch.engines import slurm_batch
from instep.launch.engines.base import JobSpec, Slot
from instep.launch.engines.hardware import Gpu
from instep.launch.engines.slurm_mailbox import Mailbox, seal
from instep.launch.engines.slurm_options import SlurmOptions
from instep.launch.engines.survey import Software, Usable, survey, too_few
from instep.records.folders import TrainingFolder
from instep.records.setups import Devices, Setup

_ASK_SLURM_SECONDS = 10.0
_REPLY_SECONDS = 180.0
_START_SECONDS = 900.0  # from the job's start to every node's answer; set-up lines take some of it
# Reasons for which Slurm queues a job that it will never start. PartitionNodeLimit may only mean drained nodes.
_HOPELESS = re.compile(r"Partition(Config|TimeLimit)|BadConstraints|InvalidQOS|NeverSatisfied|Max\w*PerJob")


class SlurmAllocation:
    devices: Devices
    slots: Sequence[Slot]

    def __init__(self, job: slurm_batch.BatchJob, nodes: list[dict[str, Any]]) -> None:
        self.job, self._nodes = job, nodes
        self._mailbox = Mailbox(job.folder)
        self._asked = time.monotonic()
        self._one_order_at_a_time = threading.Lock()
        self.lost: MachineError | None = None

    def verify(self) -> None:
        if not self.lost:
            due = time.monotonic() - self._asked > _ASK_SLURM_SECONDS
            self._asked = time.monotonic() if due else self._asked
            if self._mailbox.read("leaving") or (due and not self.job.status().alive):
                self.lost = self.job.loss()
        if self.lost:
            raise self.lost

    def order(self, orders: dict[int, dict[str, Any]]) -> dict[int, Any]:
        """Gives each node its order, and waits for their replies."""
        with self._one_order_at_a_time:
            for node, order in orders.items():
                self._mailbox.of_node(node).post("order", seal(order, self._nodes[node]["key"]))
            deadline, results = time.monotonic() + _REPLY_SECONDS, {}
            for node in orders:
                while (reply := self._mailbox.of_node(node).take("reply")) is None:
                    if time.monotonic() > deadline:
                        silent = f"Node {self._nodes[node]['name']} of Slurm job {self.job.id} no longer answers."
                        self.lost = MachineError(silent, passing=True)
                    self.verify()
                    time.sleep(0.03)
                results[node] = reply["result"]
            return results

    def crowding(self) -> float:
        """A job has its cores to itself."""
        return 1.0

    def spare_memory(self) -> int:
        """None is known of, and Slurm ends a job that takes more than it has asked for."""
        return 0

    def free_port(self, node: int) -> int:
        return int(self.order({node: {"verb": "port"}})[node])

    def start(self, spec: JobSpec) -> "SlurmJob":
        common = {"verb": "start", "training": str(spec.files.root)}
        orders = {}
        for node in dict.fromkeys(process.node for process in spec.processes):
            share = replace(spec, processes=[process for process in spec.processes if process.node == node])
            orders[node] = {**common, "spec": share.to_json()}
        self.order(orders)
        return SlurmJob(self, spec.files, list(orders))


@dataclass
class SlurmJob:
    allocation: SlurmAllocation
    files: TrainingFolder
    nodes: list[int]

    def verify(self) -> None:
        self.allocation.verify()

    def stop(self) -> None:
        """Raises if Slurm has just ended the job: the ranks' deaths are then no fault of the script's."""
        nodes, self.nodes = self.nodes, []
        if not self.allocation.lost:
            self.allocation.order({node: {"verb": "stop", "training": str(self.files.root)} for node in nodes})


@dataclass
class SlurmEngine:
    options: SlurmOptions
    cancelled: Callable[[], bool] = lambda: False
    progress: Callable[[str], None] = lambda _: None

    @contextlib.contextmanager
    def provision(
        self,
        ranks: int,
        sides: Sequence[Setup] = (),
        *,
        cpu: bool = False,
        require_gpus: bool = False,
        alone: bool = False,
    ) -> Iterator[SlurmAllocation]:
        """Slurm gives each job cores and GPUs of its own, so `alone` asks for nothing more."""
        cpu = cpu or self.options.cpu
        counts = self.options.spread(ranks)
        with slurm_batch.submitted(self.options, counts, gpus=not cpu) as job, _heartbeat(Mailbox(job.folder)):
            nodes = self._wait_for_nodes(job, len(counts))
            allocation = SlurmAllocation(job, nodes)
            usable = [Usable()] * len(nodes) if cpu else self._usable(allocation, nodes, sides)
            bare = [node for node, count in enumerate(counts) if len(usable[node].gpus) < count]
            lack = too_few(counts[bare[0]], usable[bare[0]]) if bare else ""
            if bare and require_gpus:
                raise MachineError(
                    f"GPUs are required, and the job has too few on {', '.join(nodes[node]['name'] for node in bare)}: "
                    f"{lack}. Check the engine's `partition` and `gpus_per_node`, or drop require_gpus."
                )
            hosts = [slurm_batch.address_of(node["name"]) for node in nodes]
            allocation.slots = [
                Slot(node, hosts[node], None if bare else usable[node].gpus[local], self.options.cpus_per_rank)
                for node, count in enumerate(counts)
                for local in range(count)
            ]
            names, processor = tuple(slot.gpu.name for slot in allocation.slots if slot.gpu), nodes[0]["processor"]
            on_cpu = Devices.of_cpu(processor, lack if self.options.gpus_per_node and not cpu else "")
            allocation.devices = on_cpu if bare else Devices("gpu", "nccl", names, processor)
            self.progress(f"Slurm job {job.id} runs on {', '.join(node['name'] for node in nodes)}")
            yield allocation

    def _usable(self, allocation: SlurmAllocation, nodes: list[dict[str, Any]], sides: Sequence[Setup]) -> list[Usable]:
        if not all(node["may_have_gpus"] for node in nodes):
            return [Usable()] * len(nodes)
        listed = {number: [Gpu(**gpu) for gpu in node["gpus"]] for number, node in enumerate(nodes)}
        asked = dict.fromkeys(map(Software.of, sides or [Setup(cwd=Path.cwd(), ranks=1)]))
        answers = [
            survey(software, listed, allocation.start, allocation.job.folder / f"survey-{number}", self.cancelled)
            for number, software in enumerate(asked)
        ]
        return [Usable.by_all(answer[node] for answer in answers) for node in listed]

    def _wait_for_nodes(self, job: slurm_batch.BatchJob, count: int) -> list[dict[str, Any]]:
        mailbox, submitted = Mailbox(job.folder), time.monotonic()
        queued_until, next_question, told = submitted, submitted, ""
        nodes: list[dict[str, Any]] = []
        while len(nodes) < count:
            if about := mailbox.of_node(len(nodes)).read("about"):
                nodes.append(about)
                continue
            if self.cancelled():
                raise MachineError("The run was cancelled.")
            if (now := time.monotonic()) >= next_question:
                next_question = now + min(_ASK_SLURM_SECONDS, 0.5 + (now - submitted) / 10)
                if not (status := job.status()).alive:
                    raise job.loss()
                if status.state != "RUNNING":
                    queued_until = now
                    self._give_up_if_due(job, status, now - submitted)
                    if status.reason not in (told, "None"):
                        self.progress(f"Slurm job {job.id} is {status}")
                        told = status.reason
                elif now - queued_until > _START_SECONDS:
                    raise MachineError(
                        f"Slurm job {job.id} has run for {_START_SECONDS:g} s, and not all of its "
                        f"{count} nodes have answered in {job.folder.parent}. All must see that folder."
                    )
            time.sleep(0.1)
        for node in nodes:
            if node["version"] != __version__:
                raise MachineError(f"Node {node['name']} has instep {node['version']}; install {__version__} there.")
        return nodes

    def _give_up_if_due(self, job: slurm_batch.BatchJob, status: slurm_batch.Status, waited: float) -> None:
        if _HOPELESS.search(status.reason) and "," not in (self.options.partition or ""):  # another one may take it
            raise MachineError(f"Slurm would never start job {job.id}: it is {status}. Check the engine's options.")
        if waited > self.options.queue_timeout:
            raise MachineError(
                f"Slurm job {job.id} was still {status} after {self.options.queue_timeout:g} s, and was cancelled. "
                "Raise the engine's `queue_timeout`, or ask for less."
            )


@contextlib.contextmanager
def _heartbeat(mailbox: Mailbox) -> Iterator[None]:
    stopped = threading.Event()

    def beat() -> None:
        while not stopped.wait(10):
            with contextlib.suppress(OSError):
                mailbox.post("heartbeat", time.time())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
