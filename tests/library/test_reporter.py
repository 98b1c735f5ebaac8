import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from instep import Reporter, get_current_reporter, report, report_scope
from instep.library import history
from instep.probe import session
from instep.records.plan import Plan


def test_without_a_reporter_nothing_happens():
    report({"loss": 1.0}, object())
    assert get_current_reporter() is None


def test_reporters_and_scopes_nest_and_restore_even_after_an_error():
    outer, inner, seen = Reporter(), Reporter(), {}
    with outer:
        report({"a": 1})
        with pytest.raises(ZeroDivisionError), inner, report_scope(seen):
            report({"b": 2})
            raise ZeroDivisionError
        assert get_current_reporter() is outer
        report({"c": 3})
    assert (outer.observation, inner.observation, seen) == ({"a": 1, "c": 3}, {}, {"b": 2})
    assert get_current_reporter() is None


def test_each_thread_has_its_own_reporter():
    together, reporters = threading.Barrier(2), [Reporter(), Reporter()]

    def work(number):
        with reporters[number]:
            together.wait()
            report({"thread": number})
            together.wait()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
    with Reporter() as main:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert [each.observation for each in [main, *reporters]] == [{}, {"thread": 0}, {"thread": 1}]


@pytest.mark.parametrize("listed", [lambda m: m, lambda m: m.named_children(), lambda m: dict(m.named_modules())])
def test_observers_prefix_their_keys(listed):
    model, critic = torch.nn.ModuleDict({"encoder": torch.nn.ReLU()}), []
    with Reporter() as reporter:
        reporter.add_observer("critic", critic)
        reporter.add_observers("main", listed(model))
        report({"loss": 1}, critic)
        report({"loss": 2}, model["encoder"])
        with pytest.raises(KeyError, match="add_observer"):
            report({"loss": 3}, [])
    assert reporter.observation == {"critic/loss": 1, "main/encoder/loss": 2}


def test_values_keep_no_graph_alive_and_ignore_later_changes():
    weight = torch.ones(3, requires_grad=True)
    loss, watched = (weight * 2).sum(), weakref.ref(weight)
    with report_scope() as seen:
        report({"loss": loss, "nested": [weight * 3]})
    loss /= 4
    del loss, weight
    gc.collect()
    assert watched() is None
    assert seen["loss"] == 6


def test_values_on_a_device_are_read_late_and_keep_their_steps(monkeypatch, tmp_path):
    reads = []

    class OnDevice(torch.Tensor):
        is_cpu = False

        def item(self):
            reads.append(1)
            return super().item()

    this, written = session.Session(Plan(folder=str(tmp_path))), []
    rank = this.recorder
    monkeypatch.setattr(session, "_current", this)
    monkeypatch.setattr(rank, "write", written.append)
    monkeypatch.setattr(history, "_BACKLOG", 4)
    for rank.steps in range(6):
        report({"loss": torch.tensor(rank.steps / 2).as_subclass(OnDevice), "text": "no", "many": torch.ones(2)})
        assert len(reads) == (0 if rank.steps < 3 else 4)
    [finish() for finish in this.before_end]
    assert [(entry.name, entry.step, entry.value) for entry in written] == [("loss", n, n / 2) for n in range(6)]


def test_the_library_imports_only_the_standard_library():
    code = """import sys
before = set(sys.modules)
from instep import Evaluator, Reporter, assert_on_all_ranks, report
from instep.metrics import sync
assert Evaluator([1, 3], lambda x: report({'x': sync(x)})).evaluate() == {'x': 2}
print({name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'instep'}\n"
