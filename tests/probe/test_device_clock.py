"""A full run's steps on a GPU, whose queue is acted out: the host needs 10 ms to launch a step of 100 ms."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from instep.probe.session import Session
from instep.probe.torch import clock
from instep.probe.torch.events import StepInputs, Updated
from instep.probe.torch.observers import steps
from instep.records.plan import Plan
from instep.records.trace import Step


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(host=5.0, busy_until=5.0, waited=0.0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = machine.busy_until

        def query(self):
            return self.at <= machine.host

        def synchronize(self):
            machine.waited += max(0.0, self.at - machine.host)
            machine.host = max(machine.host, self.at)

        def elapsed_time(self, later):
            assert self.query() and later.query()
            return 1000 * (later.at - self.at)

    cuda = SimpleNamespace(Event=Event, current_stream=str, is_current_stream_capturing=bool)
    monkeypatch.setattr(clock, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: machine.host))
    monkeypatch.setattr(steps, "used_gpu", lambda: "cuda:0")
    return machine


def test_steps_get_the_gpus_time_and_the_host_never_waits(machine, tmp_path):
    session, written = Session(Plan(folder=str(tmp_path), gpu=True)), []
    session.recorder.write = lambda *records: written.extend(records)
    steps.StepObserver(session)
    for number in range(300):
        machine.host += 0.01
        machine.busy_until = max(machine.busy_until, machine.host) + 0.1
        session.recorder.step = Step(0, 0.0)
        session.events.send(Updated(number, [0.1], StepInputs(losses=[torch.tensor(float(number))])))
    assert machine.waited == 0 and 0 < len(written) < 30
    for callback in session.before_end:
        callback()
    assert np.diff([step.time for step in written]) == pytest.approx([0.1] * 299)
    assert [step.loss for step in written] == list(range(300))
