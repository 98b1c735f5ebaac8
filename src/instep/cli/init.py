"""instep init SCRIPT [ARGS...]"""

import argparse
import itertools
import json
import os
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from instep.errors import InputError
from instep.launch.software import check_startable
from instep.records.secret_rules import is_plain, is_secret
from instep.records.setups import Setup
from instep.runs.destinations import Destinations
from instep.runs.output_kinds import NEW

_SUITE = """\
name: {name}
cases:
  - name: {case}
    {program}
    args: {args}
    ranks: 2                  # against the same on one process, with the same global batch
    timeout: 3600             # seconds, for each training
    checks:
      steps: {{}}               # does every step compute the same thing? Short, and needs no tolerance
      # These three train both sides to the end, or to the case's `max_steps`:
      # parity: {{loss: {{atol: 1e-3}}}}
      # accuracy: {{loss: {{margin: 0.05}}}}
      # speed: {{min_efficiency: 0.7}}

# For `instep up`:
# schedule: {{cron: "0 2 * * *", timezone: UTC}}
# notify: slack-webhook/team
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "instep init [--output FILE] (SCRIPT | -m MODULE) [ARGS...]\n       instep init [--output FILE] -- COMMAND..."
    )
    parser.add_argument("--output", "-o", type=Path, default=Path("suite.yaml"), metavar="FILE", help="%(default)s")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module in place of SCRIPT")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all after it belongs to the script")


def run(options: argparse.Namespace) -> int:
    setup = _setup(options)
    check_startable(setup)
    setup, variables = _without_secrets(setup)
    destinations = Destinations({"--output": (options.output, NEW)}, inputs=[setup.script])
    path, streamed = destinations["--output"].path, destinations["--output"].is_stream
    folder = str(setup.cwd) if streamed else os.path.abspath(path.parent)
    if setup.script:
        program = f"script: {_quoted(os.path.relpath(setup.script, folder))}"
    else:
        program = f"module: {_quoted(setup.module)}" if setup.module else f"command: {_list(setup.command)}"
    if folder != str(setup.cwd):  # the arguments' paths start here
        program += f"\n    cwd: {_quoted(os.path.relpath(setup.cwd, folder))}"
    case = setup.script.stem if setup.script else setup.module or "train"
    name = setup.cwd.name or case
    text = _SUITE.format(name=_quoted(name), case=_quoted(case), program=program, args=_list(setup.args))
    destinations.write({"--output": text})
    if not streamed:
        print(f"Wrote {path}. Run it with: instep run {shlex.quote(str(path))}")
    for variable in variables:
        source = "It is set in this shell" if variable in os.environ else "Export it first"
        print(f"{{secret:{variable}}} stands for a secret, filled in from {variable}. {source}.", file=sys.stderr)
    return 0


def _without_secrets(setup: Setup) -> tuple[Setup, list[str]]:
    """A suite gets committed, so each secret gives way to a variable: the one that holds it, or a new one."""
    words = [*setup.command, *setup.args]
    variables: list[str] = []
    exported = {value: name for name, value in os.environ.items() if is_secret(name, value) and name.isidentifier()}
    for name, value in sorted(setup.concealer.found, key=lambda secret: -len(secret[1])):
        stem = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
        names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        variable = exported.get(value) or next(each for each in names if each not in (*os.environ, *variables))
        after_name = rf"{re.escape(name)}[\\'\" \0=:]+|:(?={re.escape(value)}@)" if is_plain(value) else ""
        line, count = re.subn(rf"({after_name}){re.escape(value)}", rf"\1{{secret:{variable}}}", "\0".join(words))
        if count:
            words, variables = line.split("\0"), [*variables, variable]
    split = len(setup.command)
    return replace(setup, command=tuple(words[:split]), args=tuple(words[split:])), variables


def _setup(options: argparse.Namespace) -> Setup:
    words, here = [*(options.module or []), *options.words], Path.cwd()
    if not words or words == ["--"]:
        raise InputError("Name the training script: instep init SCRIPT [ARGS...]")
    if options.module:
        return Setup(module=words[0], args=tuple(words[1:]), cwd=here, ranks=2)
    if words[0] == "--":
        return Setup(command=tuple(words[1:]), cwd=here, ranks=2)
    return Setup(script=Path(os.path.abspath(words[0])), args=tuple(words[1:]), cwd=here, ranks=2)


def _list(words: tuple[str, ...]) -> str:
    return f"[{', '.join(map(_quoted, words))}]"


def _quoted(word: str) -> str:
    """The word as YAML, in quotes unless it is plainly safe."""
    if re.fullmatch(r"-{0,2}[A-Za-z0-9_./][A-Za-z0-9_./=+-]*", word) and word.lower() != "null":
        return word
    spelled = json.dumps(word, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in spelled)
