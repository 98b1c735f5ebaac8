import subprocess
import sys
import xml.etree.ElementTree as xml

import psutil
import pytest

THEIR_TESTS = """
import os, random, threading, time, unittest
import pytest

def on(*counts, **options):
    return pytest.mark.ranks(*counts, process_group=False, **options)

def rank():
    return int(os.environ["RANK"])

@on(2, 3, seed=7)
def test_passes(ranks, tmp_path):
    assert random.random() == random.Random(7).random() and os.environ["WORLD_SIZE"] == str(ranks)
    with open("pids", "a") as pids:
        print(os.getpid(), file=pids)

@on(2)
class TestClass:
    @pytest.mark.parametrize("double", [lambda x: 2 * x], ids=["twice"])
    def test_fails(self, double):
        print("said by", rank())
        assert double(rank()) == 0
        time.sleep(600)

@on(2)
def test_dies():
    os._exit(3) if rank() else time.sleep(600)

@on(2, timeout=0.2)
def test_hangs():
    if rank():
        time.sleep(601)

@on(2)
def test_skips():
    pytest.skip("not today")

@pytest.fixture
def lock():
    return threading.Lock()

@on(2)
def test_fixture(lock):
    pass

@on(2)
class Case(unittest.TestCase):
    def test_unittest(self):
        pass
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "test_theirs.py").write_text(THEIR_TESTS)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junit-xml=junit.xml"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INSTEP_HOME", str(folder / "home"))
        (folder / "output").write_bytes(subprocess.run(command, cwd=folder, capture_output=True, timeout=400).stdout)
    return folder


@pytest.fixture
def outcomes(project):
    cases = xml.parse(project / "junit.xml").iter("testcase")
    return {case.get("name"): "".join(f"{part.tag}: {part.text}" for part in case) for case in cases}


def test_each_rank_is_a_fresh_seeded_process_that_ends_with_the_test(project, outcomes):
    assert outcomes["test_passes[2ranks]"] == outcomes["test_passes[3ranks]"] == ""
    pids = set(map(int, (project / "pids").read_text().split()))
    assert len(pids) == 5 and not any(map(psutil.pid_exists, pids))


def test_a_failure_brings_its_ranks_traceback_values_and_output(project, outcomes):
    (text,) = (text for name, text in outcomes.items() if name.startswith("test_fails"))
    assert text.startswith("failure: Rank 1 of 2 failed first.\nTraceback")
    assert "assert double(rank()) == 0" in text and "assert 2 == 0" in text
    assert "said by 1" in (project / "output").read_text()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_dies[2ranks]", ["failure: Rank 1 of 2", "status 3"]),
        ("test_hangs[2ranks]", ["failure: ", "Rank 1 ran into the timeout", "time.sleep(601)"]),
        ("test_skips[2ranks]", ["skipped: ", "not today"]),
        ("test_fixture[2ranks]", ["failure: Can't send 'lock'"]),
        ("test_unittest", ["error: Put the ranks marker on a test function"]),
    ],
)
def test_other_endings(outcomes, name, words):
    assert all(word in outcomes[name] for word in words), outcomes[name]


def test_loading_the_plugin_imports_next_to_nothing():
    code = "import sys, pytest; old = set(sys.modules); import instep.testing.plugin; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(loaded) == ["instep", "instep.testing", "instep.testing.plugin"]
