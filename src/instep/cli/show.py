"""instep show FILE"""

import argparse
import os
import sys
from pathlib import Path

_CSV_ROWS = 500_000  # written at once


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a history file or folder, of any format")
    parser.add_argument("--csv", action="store_true", help="print the tidy frame, a row per value")
    parser.add_argument("--pattern", metavar="REGEX", help=r"for a script's output: 'loss (?P<loss>\S+)'")
    parser.add_argument("--run", dest="chosen_run", metavar="NAME", help="this run only, of a file with several")


def run(options: argparse.Namespace) -> int:
    from instep.histories.frame import named_run
    from instep.histories.read import read_history
    from instep.render.history import as_csv, overview
    from instep.render.words import printable

    frame = read_history(options.file, pattern=options.pattern)
    if options.chosen_run is not None:
        frame = named_run(frame, options.chosen_run)
    try:
        sys.stdout.flush()
        if options.csv:
            for start in range(0, len(frame), _CSV_ROWS):
                sys.stdout.buffer.write(as_csv(frame.iloc[start : start + _CSV_ROWS], header=not start))
        else:
            sys.stdout.buffer.write(printable(overview(frame)).encode() + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for note in frame.attrs["notes"] if options.csv else ():
        print(f"instep: {printable(note)}", file=sys.stderr)
    return 0
