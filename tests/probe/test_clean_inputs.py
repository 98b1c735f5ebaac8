from types import SimpleNamespace

import torch

from instep.probe.events import Events
from instep.probe.torch import fingerprints
from instep.probe.torch.events import BackwardEnded, Forward, Prepared
from instep.probe.torch.observers.clean_inputs import CleanInputObserver
from instep.records.trace import Step


def test_the_calls_that_a_fingerprint_makes_prepare_no_batch(monkeypatch):
    session = SimpleNamespace(events=Events(), recorder=SimpleNamespace(step=Step(0, 0.0)))
    batch, noisy, fingerprinted = torch.ones(4, 2), torch.zeros(4, 2), []

    def copying_first(tensor):
        fingerprinted.append(tensor)
        assert len(fingerprinted) == 1
        session.events.send(Prepared([tensor], tensor.clone()))
        return 7

    monkeypatch.setattr(fingerprints, "of", copying_first)
    CleanInputObserver(session)
    for event in (BackwardEnded(), Prepared([batch], noisy), Forward(torch.nn.Identity(), noisy, with_gradients=True)):
        session.events.send(event)
    assert session.recorder.step.clean_inputs == [7]
