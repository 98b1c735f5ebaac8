"""Scripts and commands that start their own ranks: each side gets its number of ranks, and a port of its own."""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
import sys
from typing import Any

import torch

from instep.probe.events import OptionsParsed
from instep.probe.hooks import wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.adapter.group import is_joined, refuse_count
from instep.records.folders import write_whole

_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID")
_ASKED = "INSTEP_SPAWN_ASKED"


class Launchers:
    """Most of these patches are optional: without one, a side has another number of ranks, and the checks say so."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._options: dict[str, int] = {}
        session.events.on(OptionsParsed, self._note_options)
        if "INSTEP_HOST" not in os.environ and "MASTER_PORT" in os.environ:
            os.environ.update(INSTEP_HOST=os.environ["MASTER_ADDR"], INSTEP_PORT=os.environ["MASTER_PORT"])
        spawn = sys.modules["torch.multiprocessing.spawn"]
        wrap(spawn, "start_processes", self._start_processes)
        torch.multiprocessing.start_processes = spawn.start_processes
        wrap(spawn, "_wrap", self._spawned)
        wrap_once_imported("multiprocessing.process:BaseProcess.run", self._run_and_record)
        wrap_once_imported("multiprocessing.process:BaseProcess.start", self._start_process)
        wrap_once_imported("torch.distributed.launcher.api:launch_agent", self._torchrun, optional=True)
        wrap_once_imported("accelerate.commands.launch:_validate_launch_command", self._accelerate, optional=True)
        for package, fabric in (("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric")):
            connector = f"{package}.trainer.connectors.accelerator_connector:_AcceleratorConnector"
            wrap_once_imported(f"{connector}.__init__", self._lightning, optional=True)
            wrap_once_imported(f"{fabric}.connector:_Connector.__init__", self._lightning, optional=True)
            wrap_once_imported(f"{fabric}.fabric:Fabric._validate_launched", self._fabric_run, optional=True)

    def _note_options(self, event: OptionsParsed) -> None:
        """One of them may hold the number of ranks."""
        self._options.update(event.values)
        write_whole(self._session.files.message("options", self._session.recorder.rank), json.dumps(self._options))

    def _become_launcher(self) -> None:
        """The script starts its own ranks, so one copy of it is enough."""
        if not self._session.is_launcher:
            self._session.withdraw()
            if int(os.environ.get("RANK", 0)) > 0:
                os._exit(0)
            for name in _TORCHRUN:
                os.environ.pop(name, None)

    def _start_processes(
        self, original: Any, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kwargs: Any
    ) -> Any:
        plan = self._session.plan
        if is_joined() or "torch.distributed.launcher.api" in sys._getframe(2).f_globals["__name__"]:
            return original(fn, args, nprocs, *rest, **kwargs)
        self._become_launcher()
        places = [place for place, value in enumerate(args) if type(value) is int and value == nprocs]
        write_whole(plan.files.message("spawn", 0), json.dumps(places))
        if plan.force_ranks and nprocs != plan.ranks_here:
            if (place := plan.count_argument) is None or place not in places:
                refuse_count(plan, nprocs)
            os.environ[_ASKED] = str(nprocs)
            args, nprocs = (*args[:place], plan.ranks_here, *args[place + 1 :]), plan.ranks_here
        return original(fn, args, nprocs, *rest, **kwargs)

    def _spawned(self, original: Any, fn: Any, index: int, args: Any, error_file: str) -> None:
        self._session.become_rank(index)
        asked = int(os.environ.get(_ASKED, 0))
        if asked and any(type(value) is int and value == asked for value in getattr(fn, "__globals__", {}).values()):
            refuse_count(self._session.plan, asked)  # the script may go by that too
        original(lambda *given: self._run_and_record(fn, *given), index, args, error_file)

    def _start_process(self, original: Any, process: Any) -> Any:
        """Ranks that the script starts one by one, as `Process(target=run, args=(rank, world_size))`."""
        target = getattr(process, "_target", None)
        if inspect.isfunction(target) and not is_joined():
            given = dict(zip(inspect.signature(target).parameters, process._args, strict=False)) | process._kwargs
            rank = next((value for name, value in given.items() if name.endswith("rank") and type(value) is int), None)
            if rank is not None:
                self._become_launcher()
                process.instep_rank = rank
        return original(process)

    def _run_and_record(self, run: Any, *args: Any) -> None:
        """A forked process ends without `atexit`, and multiprocessing keeps its exceptions from `sys.excepthook`."""
        if (rank := getattr(args[0], "instep_rank", None)) is not None:
            self._session.become_rank(rank)
        try:
            run(*args)
        except Exception as error:
            self._session.crashed(error)
            raise
        finally:
            self._session.end("exit")

    def _torchrun(self, original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        self._become_launcher()
        changes = {"max_restarts": 0}
        if self._session.plan.force_ranks:
            changes["nproc_per_node"] = self._session.plan.ranks_here
        config = dataclasses.replace(config, **changes)
        port = os.environ.pop("INSTEP_PORT", None)  # the launcher listens there itself, and tells its ranks
        if port and config.max_nodes == 1:
            config.rdzv_backend, config.rdzv_endpoint = "static", f"{os.environ['INSTEP_HOST']}:{port}"
            config.rdzv_configs = {**config.rdzv_configs, "rank": 0}
        return original(config, *args, **kwargs)

    def _accelerate(self, original: Any, arguments: Any) -> Any:
        """Without GPUs `accelerate launch` always starts one process, and it refuses --multi_gpu for one."""
        plan = self._session.plan
        if plan.force_ranks or not arguments.num_processes:
            arguments.num_processes = plan.ranks
        wanted, arguments.multi_gpu = arguments.num_processes, False
        arguments, *rest = original(arguments)
        if not (arguments.use_deepspeed or arguments.use_fsdp or arguments.use_megatron_lm):
            arguments.multi_gpu, arguments.cpu, arguments.num_processes = True, False, wanted
        return (arguments, *rest)

    def _fabric_run(self, original: Any, fabric: Any) -> None:
        """A script that is written for `fabric run` leaves the launch to it."""
        if not fabric._launched:
            fabric.launch()

    def _lightning(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning refuses a `devices` that differs from the number of processes that it finds itself among."""
        plan = self._session.plan
        if "LOCAL_WORLD_SIZE" in os.environ:
            local = int(os.environ["LOCAL_WORLD_SIZE"])
            kwargs.update(devices=local, num_nodes=int(os.environ["WORLD_SIZE"]) // local)
            if kwargs.get("strategy") in ("ddp_spawn", "ddp_fork"):
                kwargs["strategy"] = "ddp"
        elif plan.force_ranks:
            kwargs["devices"] = plan.ranks_here
            os.environ["MASTER_PORT"] = os.environ.get("INSTEP_PORT", "")
        return original(*args, **kwargs)
