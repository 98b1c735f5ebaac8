"""Stored files that are cut short or foreign get a message, and a killed command leaves all its files or none."""

import gzip
import shutil
import signal
import subprocess
import sys

import pytest
from runs_kit import files_in, finished_run, project

from instep import InputError
from instep.cases.run import Run
from instep.cli import main
from instep.gates.baseline import BaselineSource
from instep.runs import past
from instep.suite.load import load_suite

DAMAGE = {
    "cut short": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "binary": lambda content: b"\x80\xff\x00",
    "a list": lambda content: b"[1]",
    "foreign": lambda content: b'{"accuracy": 0.9}',
    "wrong types": lambda content: b'{"format": 1, "case": 3, "checks": 3, "name": 3}',
    "newer": lambda content: content.replace(b'"format": 1', b'"format": 99'),
    "deep": lambda content: b"[" * 100_000,
}


def repacked(change):
    return lambda content: gzip.compress(change(gzip.decompress(content)))


TRACE_DAMAGE = {
    "cut short": lambda content: content[:-9],
    "a flipped bit": lambda content: content[:999] + bytes([content[999] ^ 1]) + content[1000:],
    "empty": lambda content: b"",
    "not gzip": lambda content: b"version https://git-lfs",
    "lacks a rank": repacked(lambda text: text[: text.index(b"\n\n") + 2]),
    "lacks its last lines": repacked(lambda text: text[: text.rindex(b'{"kind":"step"')]),
    "no records": repacked(lambda text: b"[1]\n\n"),
}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := project(tmp_path / "vision", ["baseline.json", "more/second.json"]))
    return folder


def damage(path, how):
    path.write_bytes(how(path.read_bytes()))


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize(
    ("name", "with_owner"),
    [("result.json", True), ("result.json", False), ("measured.json", True), ("owner.json", True)],
)
def test_a_damaged_run_is_refused_and_no_older_one_takes_its_place(here, name, with_owner, how, capsys):
    older, run = finished_run(here), finished_run(here, with_owner=with_owner)
    damage(path := next(run.root.rglob(name)), DAMAGE[how])
    accepting = [["baseline", "accept", given] for given in ("latest", "suite.yaml", run.id, str(run.root))]
    for command in (*accepting, ["baseline", "export", "latest", "--throughput=t.json"], ["trend", "suite.yaml"]):
        assert main(command) == 2
        assert str(path) in capsys.readouterr().err
    assert set(files_in(here)) == {"suite.yaml", "train.py"}
    last = past.last_verdicts(load_suite(here).owner, ["net0"], before=finished_run(here))
    assert last["net0"]["run"] == (run.id if name == "measured.json" else older.id)


@pytest.mark.parametrize("how", DAMAGE)
def test_a_retry_refuses_a_damaged_outcome_before_it_starts(here, how):
    run = finished_run(here)
    damage(run.case("net1").outcome, DAMAGE[how])
    with pytest.raises(InputError, match=r"net1/outcome\.json"):
        Run(load_suite(here), run.id.rpartition("-")[2], 2)


@pytest.mark.parametrize("how", TRACE_DAMAGE)
def test_a_damaged_trace_is_not_accepted(here, how, capsys):
    assert main(["baseline", "accept", finished_run(here).id]) == 0
    before = files_in(here)
    damage(trace := finished_run(here, 200).case("net1").step_trace, TRACE_DAMAGE[how])
    assert (main(["baseline", "accept", "latest"]), files_in(here)) == (2, before)
    assert str(trace) in capsys.readouterr().err


def test_nor_is_one_carried_over_from_the_baseline(here):
    assert main(["baseline", "accept", finished_run(here).id]) == 0
    finished_run(here).case("net0").step_trace.unlink()
    assert main(["baseline", "accept", "latest"]) == 0
    damage(next(here.glob("baseline-traces/*")), TRACE_DAMAGE["cut short"])
    assert main(["baseline", "accept", "latest"]) == 2


def test_a_baseline_behind_a_link_finds_its_traces(here, tmp_path):
    (here / "baseline.json").symlink_to(tmp_path / "shared" / "vision.json")
    assert main(["baseline", "accept", finished_run(here).id]) == 0
    assert len(BaselineSource.of(load_suite(here).cases[0].full).traces()) == 2


# Runs the command once for every third line that the writing executes, and kills the victim at that line.
KILLER = """
import os, shutil, signal, sys
import instep.runs.export, instep.suite.load
from instep.cli import main

victim, copies, *command = sys.argv[1:]

def run_until(line):
    left, second = [line], []
    def trace(frame, event, _):
        if not (frame.f_code.co_filename.endswith("transaction.py") and frame.f_code.co_name[0] != "<"):
            return None
        second[:] = [frame.f_locals["second"]] if "second" in frame.f_locals else second
        left[0] -= event == "line"
        if not left[0]:
            left[0] = -1
            if victim == "group":
                os.killpg(0, signal.SIGKILL)
            elif second:
                second[0].kill()
        return trace
    os.setpgid(0, 0)
    sys.settrace(trace)
    code = main(command)
    os._exit(code or int(left[0] < 0))

here = os.getcwd()
shutil.copytree(here, f"{copies}/start")
for line in range(1, 10_000, 3):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.dup2(writing, 1)
        run_until(line)
    os.close(writing)
    with open(reading, "rb") as output:
        output.read()  # until no process of the command is left
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.rename(here, f"{copies}/{line:05}_{status}")
    shutil.copytree(f"{copies}/start", here)
    os.chdir(here)
    if not status:
        break
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "command"),
    [
        ("group", "accept latest"),
        ("group", "export latest --throughput t.json --inference new/i.json"),
        ("second", "export latest --throughput t.json --inference new/i.json"),
    ],
)
def test_a_kill_at_any_moment_leaves_all_files_or_none(here, tmp_path, victim, command):
    finished_run(here)
    assert main(["baseline", "accept", "latest"]) == main(["baseline", "export", "latest", "--throughput=t.json"]) == 0
    for case in finished_run(here, 200).cases():
        damage(case.step_trace, repacked(lambda text: text.replace(b'"cpu"', b'"other"')))
    before, copies = files_in(here), tmp_path / "copies"
    subprocess.run([sys.executable, "-c", KILLER, victim, copies, "baseline", *command.split()], check=True)
    shutil.rmtree(copies / "start")
    *killed, whole = sorted(copies.iterdir())
    after = files_in(whole)
    assert len(killed) > 10 and after != before
    assert {path.name.partition("_")[2] for path in killed} == {f"{-signal.SIGKILL}" if victim == "group" else "1"}
    states = [[before, after].index(files_in(path)) for path in killed]
    assert states == sorted(states) and set(states) == ({0, 1} if victim == "group" else {1})
