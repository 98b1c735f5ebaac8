"""Other programs that a training starts. They don't run the probe, so the overlay reaches them only in part."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from instep.probe import boot
from instep.probe.hooks import wrap
from instep.probe.sandbox.overlay import Overlay
from instep.probe.sandbox.redirect import patch
from instep.records.folders import write_whole
from instep.records.plan import PLAN_VARIABLE, Plan

TOOLS = ("rm", "rmdir", "mv", "cp", "mkdir", "touch", "ln", "tee")  # see tools.py
_LAUNCHERS = ("python", "python3", "torchrun", "accelerate")
_BOOT = os.path.dirname(boot.__file__)
_PLAIN_WORD = r"[\w./@%+,=:-]+"
# A word of a command line, with the redirection before it. Quoted text is matched so that it can be skipped.
_WORD = re.compile(r"""(>>?\s*)?((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|<>()'"\\])+)""")
_WITH_PROBE = """#!/bin/sh
export {variable}={plan}
case ":$PYTHONPATH:" in *:{boot}:*) ;; *) export PYTHONPATH={boot}${{PYTHONPATH:+:$PYTHONPATH}} ;; esac
"""
_NEXT_ON_PATH = """IFS=:
for folder in $PATH; do
  if [ -x "$folder/{name}" ] && ! [ "$folder/{name}" -ef "$0" ]; then exec "$folder/{name}" "$@"; fi
done
echo "{name}: not found" >&2
exit 127
"""


def guards(plan: Plan) -> str:
    """A folder for the front of PATH. Its `rm` and `mv` see the overlay, and its `python` can't lose the probe."""
    folder = plan.files.programs
    if not (folder / _LAUNCHERS[-1]).exists():
        start = _WITH_PROBE.format(
            variable=PLAN_VARIABLE, plan=shlex.quote(str(plan.files.plan)), boot=shlex.quote(_BOOT)
        )
        tool = shlex.join([sys.executable, "-c", "from instep.probe.sandbox.tools import main; main()"])
        bodies = {name: f'exec {tool} {name} "$@"\n' for name in TOOLS}
        for name, body in (bodies | {name: _NEXT_ON_PATH.format(name=name) for name in _LAUNCHERS}).items():
            draft = folder / f".{name}-{os.urandom(4).hex()}"
            write_whole(draft, start + body)
            draft.chmod(0o755)
            draft.replace(folder / name)
    return str(folder)


def install(overlay: Overlay, plan: Plan) -> None:
    def guarded(env: Mapping[Any, Any]) -> dict[str, str]:
        plain = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        for name, entry, default in (("PATH", guards(plan), os.defpath), ("PYTHONPATH", _BOOT, "")):
            others = [other for other in plain.get(name, default).split(":") if other and other != entry]
            plain[name] = ":".join([entry, *others])
        return {**plain, PLAN_VARIABLE: str(plan.files.plan)}

    def popen(call: Any, process: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        if len(rest) < 7:  # the others are as good as always given by name
            cwd = os.fsdecode(kwargs.get("cwd") or ".")
            if kwargs.get("shell"):
                args = _rewrite_line(overlay, args, cwd) if isinstance(args, str) else args
            elif isinstance(args, (list, tuple)):
                args = _rewrite_words(overlay, args, cwd)
            kwargs["env"] = guarded(os.environ if kwargs.get("env") is None else kwargs["env"])
            folder = overlay.locate(cwd) if kwargs.get("cwd") or _is_git(args) else None
            while folder and not folder.lower and folder.upper and _is_git(args):  # it looks upwards for the repository
                folder = overlay.locate(os.path.dirname(folder.path))
            kwargs["cwd"] = folder and overlay.real(folder)
        return call(process, args, *rest, **kwargs)

    def system(call: Any, command: Any) -> Any:
        env = guarded(os.environ)
        exports = " ".join(f"{name}={shlex.quote(env[name])}" for name in ("PATH", "PYTHONPATH", PLAN_VARIABLE))
        return call(f"export {exports}; {_rewrite_line(overlay, os.fsdecode(command), '.')}")

    patch("subprocess:Popen.__init__", popen)
    wrap(os, "system", system)


def _is_git(args: Any) -> bool:
    words = args.split() if isinstance(args, str) else args
    return isinstance(words, (list, tuple)) and bool(words) and os.path.basename(os.fsdecode(words[0])) == "git"


def _written(overlay: Overlay, word: Any, cwd: str) -> Any:
    """The real path for a word that names something which only the view holds."""
    text = os.fspath(word)
    if not isinstance(text, str) or text.startswith("-") or not ("/" in text or "." in text):
        return word
    try:
        place = overlay.locate(os.path.join(cwd, text))
        if place.straight or (place.lower and overlay.real(place) == (place.path or "/")):
            return word
        if place.upper:
            return overlay.real(place)
        return word if overlay.locate(os.path.dirname(place.path)).lower else overlay.writable(place)
    except (OSError, ValueError):
        return word


def _rewrite_words(overlay: Overlay, words: Any, cwd: str) -> Any:
    program = os.path.basename(os.fsdecode(words[0])) if words else ""
    if program in ("sh", "bash") and len(words) == 3 and words[1] == "-c":
        return [words[0], "-c", _rewrite_line(overlay, os.fsdecode(words[2]), cwd)]
    if program.startswith("python"):  # it sees the overlay, once it has found its script
        return [*words[:1], *(_written(overlay, word, cwd) for word in words[1:2]), *words[2:]]
    return words if program in _LAUNCHERS else [_written(overlay, word, cwd) for word in words]


def _rewrite_line(overlay: Overlay, line: str, cwd: str) -> str:
    moves = re.search(r"\b(cd|pushd)\b", line)

    def rewrite(match: re.Match[str]) -> str:
        arrow, word = match[1] or "", match[2]
        path = word[1:-1] if re.fullmatch(r"""'[^']+'|"[^"$`\\]+\"""", word) else word
        if (path == word and not re.fullmatch(_PLAIN_WORD, word)) or (moves and not path.startswith("/")):
            return match[0]
        try:
            convert = overlay.to_change if ">>" in arrow else overlay.to_replace
            real = convert(os.path.join(cwd, path)) if arrow else _written(overlay, path, cwd)
        except OSError:
            return match[0]
        return match[0] if real == path else arrow + shlex.quote(real)

    return line if "<<" in line else _WORD.sub(rewrite, line)
