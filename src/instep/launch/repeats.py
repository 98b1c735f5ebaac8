"""Repeats of trainings, for their speed: one alone, or two that live together and take turns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from instep.errors import MachineError
from instep.launch.training import Runner, Running
from instep.records.folders import TrainingFolder, write_whole
from instep.records.plan import Shifts
from instep.records.setups import Training

_SHARE_OF_MEMORY = 0.6  # for both sides. The rest is for loaders' workers, a GPU's contexts and other programs
_PATIENCE = 4  # times as long as both took alone


class BrokenTogether(Exception):
    """Trainings that ran alone have not run side by side."""


def alone(runner: Runner, name: str, first: Training) -> Training:
    with _start_again(runner, name, first) as running:
        return running.wait()


def fit_together(runner: Runner, sides: Sequence[Training]) -> bool:
    if any(len({trace.steps[-1].step if trace.steps else 0 for trace in side.traces}) != 1 for side in sides):
        return False  # a rank might rest while another waits for it
    resident, on_gpus = 0, 0.0
    for side in sides:
        ends = [trace.end for trace in side.traces if trace.end]
        if len(ends) < len(side.traces):
            return False
        resident += sum(end.resident for end in ends)
        on_gpus += max(end.share_of_gpu for end in ends)
    return resident < _SHARE_OF_MEMORY * runner.allocation.spare_memory() and on_gpus < _SHARE_OF_MEMORY


def in_shifts(runner: Runner, firsts: dict[str, Training], count: float) -> dict[str, Training]:
    """Repeats two trainings under new names, each in so many shifts."""
    timeout = 60 + _PATIENCE * sum(first.seconds for first in firsts.values())
    folders = [runner.folder.training(name) for name in firsts]
    with ExitStack() as started:
        both = []
        for place, (name, first) in enumerate(firsts.items()):
            steps = (first.traces[0].steps[-1].step + 1) / count
            shifts = Shifts(str(folders[1 - place].root), steps, goes_first=place == 0)
            first = replace(first, setup=replace(first.setup, timeout=timeout))
            both.append(started.enter_context(_start_again(runner, name, first, folders[place], shifts)))
        both[0].partner = both[1]
        trainings = {}
        for running in both:
            try:
                trainings[running.name] = running.wait()
            except MachineError as error:
                if not error.passing:
                    raise
                raise BrokenTogether(error) from None  # such as over a port that both want
            if not (training := trainings[running.name]).ok:
                raise BrokenTogether(f"{training.message} Logs: {' and '.join(str(each.root) for each in folders)}")
        return trainings


@contextmanager
def _start_again(
    runner: Runner, name: str, first: Training, files: TrainingFolder | None = None, shifts: Shifts | None = None
) -> Iterator[Running]:
    plan = replace(first.plan, is_followed=False, is_watched=False, shifts=shifts)
    with runner.start(name, first.setup, plan, files) as running:
        if first.files.reference_plan.exists():
            write_whole(running.files.reference_plan, first.files.reference_plan.read_bytes())
        yield running
