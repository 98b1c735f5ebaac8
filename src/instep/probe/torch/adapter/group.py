"""The process group: who this rank is, and set-ups that the probe can't vouch for."""

from __future__ import annotations

import functools
import inspect
import json
import os
import sys
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from instep.library.gpus import used_gpu
from instep.probe import frames
from instep.probe.events import RankKnown
from instep.probe.hooks import wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.adapter.shutdown import let_gloo_settle
from instep.records.folders import write_whole
from instep.records.plan import Plan

_UNSUPPORTED = {
    "torch.distributed.algorithms.join:Join.__enter__": "uneven inputs under Join",
    "torch.distributed.algorithms.model_averaging.averagers:ModelAverager.__init__": "weight averaging",
    "torch.optim:LBFGS.__init__": "LBFGS, whose steps depend on each other",
}


class Group:
    def __init__(self, session: Session) -> None:
        self._session = session
        for target, what in _UNSUPPORTED.items():
            wrap_once_imported(target, functools.partial(self._flag, what))
        if dist.is_available():
            wrap(dist, "init_process_group", self._join)
            wrap(dist, "destroy_process_group", self._leave)

    def declare(self) -> None:
        """Makes this process a rank of the trace."""
        session, recorder = self._session, self._session.recorder
        joined = is_joined()
        if session.is_launcher or (recorder.header and not joined):
            return
        gpu = used_gpu() if session.plan.gpu else None
        if gpu is not None:
            recorder.device_memory = functools.partial(torch.cuda.max_memory_allocated, gpu)
            capacity = torch.cuda.get_device_properties(gpu).total_memory
            recorder.share_of_gpu = lambda: torch.cuda.max_memory_reserved(gpu) / capacity
        session.open(
            rank=dist.get_rank() if joined else int(os.environ.get("RANK", recorder.rank)),
            world=dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1)),
            framework="keras" if "keras.src.backend.torch" in sys.modules else "torch",
            device="cpu" if gpu is None else torch.cuda.get_device_name(gpu),
            backend=_backend("cpu" if gpu is None else "cuda") if joined else "",
        )

    def _flag(self, what: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._session.unsupported(what)
        return original(*args, **kwargs)

    def _join(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        plan = self._session.plan
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        rank = given.get("rank", -1)
        world = given.get("world_size", -1)
        is_bound = plan.force_ranks or (plan.layout == "ranks" and "TORCHELASTIC_RUN_ID" in os.environ)
        if world is None or world < 1:
            world = int(os.environ.get("WORLD_SIZE") or plan.ranks) if plan.layout == "ranks" else plan.ranks
        if world != plan.ranks and is_bound:
            refuse_count(plan, world)
        if port := os.environ.get("INSTEP_PORT"):
            # A port written into the script would clash with the other side's, and with other runs.
            os.environ["MASTER_PORT"] = port
            method = given.get("init_method") or ""
            if method.startswith(("tcp://", "file://")) and "?" not in method:
                given["init_method"] = f"tcp://{os.environ['INSTEP_HOST']}:{port}"
            os.environ["MASTER_ADDR"] = os.environ["INSTEP_HOST"]
        if rank is not None and rank >= 0:
            self._session.events.send(RankKnown(rank))
        result = original(**given)
        self.declare()
        return result

    def _leave(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._session.last_line = frames.position(sys._getframe())
        let_gloo_settle()
        return original(*args, **kwargs)


def refuse_count(plan: Plan, asked: int) -> NoReturn:
    """Ends a script that wants another number of ranks than this side has."""
    message = (
        f"The script asks for {asked} ranks, and this side has {plan.ranks}. Have it read WORLD_SIZE or "
        "torch.cuda.device_count(), or pass its own option for that (for the reference: --reference-args, or "
        "`reference: {args: [...]}` in a suite)."
    )
    write_whole(plan.files.message("count", 0), json.dumps(message))
    sys.exit(f"instep: {message}")


def _backend(device: str) -> str:
    """A group may have one for each kind of device, as in "cpu:gloo,cuda:nccl"."""
    by_device = dict(entry.split(":") for entry in dist.get_backend_config().split(",") if ":" in entry)
    return str(by_device.get(device) or dist.get_backend())


def is_joined() -> bool:
    return bool(dist.is_available() and dist.is_initialized())
