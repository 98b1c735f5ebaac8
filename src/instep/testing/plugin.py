"""The pytest plugin. Every pytest run loads it, so it imports the rest of instep only for a marked test."""

import inspect
from dataclasses import dataclass

import pytest

_USAGE = "ranks(N, ..., seed=0, timeout=600, process_group=True, cpu=False)"


@dataclass(frozen=True)
class Options:
    seed: int = 0
    timeout: float = 600
    process_group: bool = True
    cpu: bool = False


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: run the test's body on N fresh processes, once for each N (instep)")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        counts = marker.args or (2,)
        known = marker.kwargs.keys() <= inspect.signature(Options).parameters.keys()
        if not known or not all(type(count) is int and count > 0 for count in counts):
            pytest.fail(f"{metafunc.definition.name}: write the marker as {_USAGE}, with N above 0.", pytrace=False)
        if "ranks" not in metafunc.fixturenames:
            metafunc.fixturenames.append("ranks")
        metafunc.parametrize("ranks", counts, ids=[f"{count}ranks" for count in counts])


def pytest_runtest_setup(item: pytest.Item) -> None:
    # Such a test would run in this one process, and pass without having tested anything.
    if item.get_closest_marker("ranks") and "ranks" not in getattr(getattr(item, "callspec", None), "params", ()):
        pytest.fail("Put the ranks marker on a test function or plain class, not on a TestCase or a parameter.", False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    from instep.testing.on_ranks import run_on_ranks

    run_on_ranks(pyfuncitem, Options(**marker.kwargs))
    return True
