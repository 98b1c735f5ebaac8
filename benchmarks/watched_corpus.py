"""Runs the PyTorch corpora as real jobs under `instep watch`, and counts its verdicts. Words choose among the cases."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from corpus import cases, parallel_cases, sharded_cases

SECONDS = 40  # after which a job is told to end, which makes it an error unless a fault has shown


def watch(case):
    with tempfile.TemporaryDirectory() as folder:
        script, *args = case.words(Path(folder))
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={case.ranks}"]
        job = ["timeout", str(SECONDS), sys.executable, *launcher * ("spawn" not in script.name), script, *args]
        command = [sys.executable, "-m", "instep", "watch", "--every=4", "--json=result.json", "--", *job]
        env = os.environ | {"INSTEP_HOME": f"{folder}/home", "ACCELERATE_USE_CPU": "true"}
        subprocess.run(command, cwd=folder, env=env, capture_output=True)
        result = json.loads(Path(folder, "result.json").read_text())
    found = [f"{each['cause']}: {each['message']}" for each in result["findings"]]
    print(f"{result['verdict']:12} {case.id}", *found, sep="\n    ", flush=True)
    return result["verdict"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--faulty", action="store_true", help="the scripts with a fault, in place of the healthy ones")
    options = parser.parse_args()
    corpus = [*parallel_cases.CASES, *sharded_cases.CASES, *cases.CASES]
    corpus = [case for case in corpus if (case.verdict == "fail") == options.faulty]
    with ThreadPoolExecutor(2) as pool:
        verdicts = pool.map(watch, [case for case in corpus if any(word in case.id for word in options.words)])
    print(dict(Counter(verdicts)))
