"""`instep watch`: the user's real job, with a look at its ranks every so many steps."""

import argparse
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from instep.cli.check import positive
from instep.cli.results import deliver
from instep.errors import InputError
from instep.records import store
from instep.records.looks import EVERY, Orders
from instep.records.results import Result, Verdict
from instep.records.secrets import Concealer
from instep.render import watch as words
from instep.render.words import describe, printable
from instep.runs.destinations import Destinations
from instep.runs.output_kinds import RESULT
from instep.runs.pruning import run_of_command
from instep.runs.store import write_result
from instep.watching.job import run_job
from instep.watching.rules import Fault
from instep.watching.watcher import Watcher

LAST_LOOKS_SECONDS = 10  # that other nodes get, once the job has ended here


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "instep watch [--every N] [--allow CAUSE] [--json FILE] -- COMMAND..."
    add = parser.add_argument
    add("--every", type=positive, default=EVERY, metavar="N", help="optimizer steps between looks (%(default)s)")
    add("--allow", action="append", default=[], choices=words.CAUSES, metavar="CAUSE", help="treat it as a note")
    add("--json", type=Path, metavar="FILE", help="also write the result there, when the job ends")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    if not (command := options.words[options.words[:1] == ["--"] :]):
        raise InputError("Name the job's command, as in `instep watch -- torchrun --nproc-per-node 2 train.py`.")
    destinations = Destinations({"--json": (options.json, RESULT)}, inputs=[])
    concealer, began = Concealer.of(command), time.monotonic()
    name = Path(next((word for word in command if word.endswith((".py", ".sh"))), command[0]))
    with run_of_command("watch") as folder:
        (own := folder.case("watch").root).mkdir(parents=True)
        watcher = Watcher(Orders(str(own), str(store.looks_folder()), options.every), began=own.stat().st_mtime)

        def tell(fault: Fault) -> None:
            _say("\n  ".join(describe(concealer.record(words.as_finding(fault, options.allow)))))

        look = partial(watcher.report, tell)

        status = run_job(command, watcher.orders, look)
        look()
        deadline = time.monotonic() + LAST_LOOKS_SECONDS
        while watcher.awaits_other_nodes and time.monotonic() < deadline:
            time.sleep(0.5)
            look()
        look(finally_=True)
        watcher.close()
    if ranks := watcher.ranks_of_anothers_job:
        for reason in (reasons := watcher.orders.reasons_to_give_up()):
            _say(concealer.text(f"The watch broke off: {reason}"))
        _say(f"The verdict on {words.rank_list(ranks)} comes from the watch of rank 0.")
        return Verdict.ERROR.exit_code if status else Verdict.INCONCLUSIVE.exit_code * bool(reasons)
    check = words.as_result(watcher, name.name, options.allow, status)
    check.case, check.seconds = name.stem, time.monotonic() - began
    about = {"run": folder.id, "folder": str(folder.root), "job_status": status}
    result = Result(checks=[concealer.record(check)], about=about)
    write_result(folder.result, result)
    return deliver(result, destinations)


def _say(text: str) -> None:
    with suppress(OSError):  # a terminal that has hung up must not end the watch
        print(f"instep: {printable(text)}", file=sys.stderr, flush=True)
