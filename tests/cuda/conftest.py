import pytest

from instep.launch.engines.local import usable_gpus

_WORDS = {"passed": "verified", "failed": "FAILED", "error": "FAILED", "skipped": "not run"}


@pytest.fixture(autouse=True)
def gpus(request, record_property):
    record_property("claim", request.function.__doc__)
    if not (usable := usable_gpus()).gpus:
        pytest.skip(usable.obstacle or "no GPU")
    record_property("on", f"{len(usable.gpus)} x {usable.gpus[0].name}")
    return usable.gpus


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("markexpr") != "cuda":
        return
    terminalreporter.section("What was verified")
    for outcome, word in _WORDS.items():
        for report in terminalreporter.stats.get(outcome, ()):
            about = dict(getattr(report, "user_properties", ()))
            detail = report.longrepr[2].removeprefix("Skipped: ") if outcome == "skipped" else about.get("on")
            terminalreporter.line(f"{word:9} {about.get('claim') or report.nodeid} ({detail})")
    if not terminalreporter.stats.get("passed"):
        terminalreporter.line("Nothing was verified.")


def pytest_sessionfinish(session):
    """Tests that were all skipped have shown nothing."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("markexpr") == "cuda" and not reporter.stats.get("passed"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED
