"""An error of instep's own ends the watch, and never reaches the job."""

from instep.records.looks import Orders
from instep.watching.watcher import Watcher


def test_an_error_in_telling_a_fault_ends_only_the_watch(tmp_path, monkeypatch):
    watcher = Watcher(Orders(str(tmp_path), str(tmp_path / "looks"), 1))
    monkeypatch.setattr(watcher, "poll", lambda finally_: ["a fault"])
    watcher.report(lambda fault: {}[fault])
    assert list(watcher.orders.reasons_to_give_up()) == ["KeyError: 'a fault'"]
