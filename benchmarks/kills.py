"""Kills each of instep's processes in turn, at random moments, and counts what is left behind."""

import argparse
import collections
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

INSTEP = [sys.executable, "-m", "instep"]
# It writes all the time, and leaves a daemon in a session of its own, with an empty environment.
SCRIPT = """
import os, subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", os.getcwd()], start_new_session=True, env={})
for step in range(100):
    open("checkpoint", "w").write("junk")
    open("log.csv", "w").write(f"epoch,val_accuracy\\n{step},1\\n")
    time.sleep(0.01)
"""
CASE = "script: train.py, ranks: 1, reference: none, history: log.csv, checks: {accuracy: {val_accuracy: {min: 1}}}"
SUITE = f"cases: [{{name: one, {CASE}}}, {{name: two, {CASE}}}]"
COMMANDS = {
    "check": ["check", "--cpu", "--json", "out.json", "train.py"],
    "run": ["run", "suite.yaml"],
    "up": ["up", "--port", "0"],
}
# The command, its victim, and a word of the victim's command line; none for the command itself.
VICTIMS = [
    *[("check", "instep", ""), ("check", "supervisor", "supervisor.py"), ("check", "rank", "train.py")] * 4,
    *[("run", "instep", ""), ("run", "supervisor", "supervisor.py")],
    *[("run", "lifeline", "lifeline.py"), ("run", "server", "uvicorn")],
    *[
        ("up", "instep", ""),
        ("up", "lifeline", "lifeline.py"),
        ("up", "worker", "worker"),
        ("up", "flow", "prefect.engine"),
    ],
]


def belonging_to(folder: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if str(folder) in process.cmdline() or process.environ().get("KILLS_FOLDER") == str(folder):
                found.append(process)
    return found


def named(folder: Path, word: str) -> list[psutil.Process]:
    found = []
    for process in belonging_to(folder):
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if words[: len(INSTEP)] != INSTEP and any(part.endswith(word) for part in words):
                found.append(process)
    return found


def wait_until(condition, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())


def kill_once(folder: Path, command: str, word: str, chance: random.Random) -> bool:
    """False if the victim had ended before its moment came."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    env |= {"KILLS_FOLDER": str(folder), "INSTEP_HOME": f"{folder}/home", "PREFECT_HOME": f"{folder}/prefect"}
    env |= {"PREFECT_WORKER_QUERY_SECONDS": "1", "DO_NOT_TRACK": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([*INSTEP, *COMMANDS[command]], cwd=folder, env=env, **pipes) as instep:
        if command == "up":
            start_deployment(folder, instep.stdout.readline().split()[1])
        wait_until(lambda: named(folder, "supervisor.py") or instep.poll() is not None, 300)
        time.sleep(chance.uniform(0, 1.2))
        victims = named(folder, word) if word else [psutil.Process(instep.pid)] * (instep.poll() is None)
        hit = False
        with contextlib.suppress(psutil.Error, IndexError):
            chance.choice(victims).kill()
            hit = True
        if command == "up":  # its trainings must end by themselves, before it is asked to
            wait_until(lambda: not named(folder, "prefect.engine"), 120)
            hit = hit and (wait_until(lambda: not named(folder, str(folder)), 60) or sys.exit("A training lives on."))
            instep.terminate()
        instep.communicate(timeout=300)
    return hit


def start_deployment(folder: Path, ui: str) -> None:
    login = tuple((folder / "home/server-password").read_text().strip().split(":", 1))
    with httpx.Client(base_url=f"{ui}/api", auth=login, trust_env=False, timeout=60) as client:
        wait_until(lambda: client.get("/deployments/name/validate/on-demand").is_success, 120)
        deployment = client.get("/deployments/name/validate/on-demand").json()["id"]
        client.post(f"/deployments/{deployment}/create_flow_run", json={"state": {"type": "SCHEDULED"}})


def half_written(folder: Path) -> list[Path]:
    bad = [*folder.rglob("*.part"), *([] if (folder / "checkpoint").read_text() == "mine" else [folder / "checkpoint"])]
    for path in (*folder.glob("*.json"), *(folder / "home").rglob("*.json")):
        try:
            json.loads(path.read_bytes())
        except ValueError:
            bad.append(path)
    return bad


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=100)
parser.add_argument("--only", choices=COMMANDS, nargs="+", default=COMMANDS)
options, chance = parser.parse_args(), random.Random(0)
victims = [victim for victim in VICTIMS if victim[0] in options.only]
kills: collections.Counter[str] = collections.Counter()
survivors = damaged = 0
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    for name, text in {"train.py": SCRIPT, "suite.yaml": SUITE, "checkpoint": "mine"}.items():
        (folder / name).write_text(text)
    while kills.total() < options.kills:
        print(f"{kills.total()} kills so far", end="\r", file=sys.stderr, flush=True)
        command, victim, word = victims[kills.total() % len(victims)]
        if not any(kill_once(folder, command, word, chance) for _ in range(5)):
            sys.exit(f"{command}: no {victim} was there to kill.")
        kills[f"{command}: {victim}"] += 1
        wait_until(lambda: not belonging_to(folder), 40)
        for process in belonging_to(folder):
            print(f"after {command}: {victim}, left {process.cmdline()}", flush=True)
            survivors += 1
            process.kill()
        for path in half_written(folder):
            print(f"after {command}: {victim}, half of {path}", flush=True)
            damaged += 1
            path.unlink()
print(*(f"{count:4}  {name}" for name, count in kills.items()), sep="\n")
print(f"{kills.total()} kills left {survivors} processes and {damaged} half-written files")
sys.exit(bool(survivors or damaged))
