"""When a step has ended. The host runs ahead of a GPU, so there only the GPU can tell."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Moment:
    on_the_host: float
    event: Any = None  # behind all the work that the GPU had been given by then

    @property
    def has_come(self) -> bool:
        return self.event is None or bool(self.event.query())


class Clock:
    def __init__(self, gpu: torch.device | None) -> None:
        self.gpu = gpu
        self._stream: Any = None
        self._latest: tuple[Any, float] | None = None  # an event that has been read, and its time

    def now(self, *, ends_a_step: bool = True) -> Moment:
        """Never waits for the device. Within a step, other streams only count as far as its own waits for them."""
        if self.gpu is None or torch.cuda.is_current_stream_capturing():
            return Moment(time.perf_counter())
        if ends_a_step or self._stream is None:
            self._stream = torch.cuda.current_stream(self.gpu)
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return Moment(time.perf_counter(), event)

    def seconds(self, moment: Moment) -> float:
        """Waits until it has come. Ask in order: each is measured from the last, as a span has only 24 bits."""
        if moment.event is None:
            return moment.on_the_host
        moment.event.synchronize()
        last = self._latest
        seconds = last[1] + last[0].elapsed_time(moment.event) / 1000 if last else moment.on_the_host
        self._latest = moment.event, seconds
        return float(seconds)


def on_the_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is queued, and not waited for: it holds its values from the next `Moment` on."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
