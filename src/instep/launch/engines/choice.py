"""The engine that a suite's `engine` section describes."""

from collections.abc import Callable

from instep.launch.engines.base import Engine
from instep.launch.engines.local import LocalEngine
from instep.launch.engines.slurm_options import SlurmOptions


def engine_for(
    options: object, *, cancelled: Callable[[], bool] = lambda: False, progress: Callable[[str], None]
) -> Engine:
    if isinstance(options, SlurmOptions):
        from instep.launch.engines.slurm import SlurmEngine  # it loads submitit

        return SlurmEngine(options, cancelled, progress)
    return LocalEngine(cancelled, progress, share_gpu=getattr(options, "share_gpu", False))
