"""`rm`, `mv`, `cp` and their like where no overlay can be mounted: the real program, run on the upper layer."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from stat import S_ISDIR

from instep.probe.sandbox.overlay import Overlay, Place
from instep.records.guarding import Guarding
from instep.records.plan import PLAN_VARIABLE, Plan

_TAKE_A_VALUE = {"touch": ("-d", "-r", "-t"), "mkdir": ("-m",), "mv": ("-S",), "cp": ("-S",), "ln": ("-S",)}


def main() -> None:
    name, *words = sys.argv[1:]
    files = Plan.load(os.environ[PLAN_VARIABLE]).files
    overlay, own = Overlay(files, (Guarding.read(files) or Guarding()).writable), str(files.programs)
    program = shutil.which(name, path=":".join(entry for entry in os.get_exec_path() if entry != own))
    options, paths = _split(name, words)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        arguments = _stage(overlay, name, options, paths)
    except OSError as error:
        sys.exit(f"{name}: {error}")
    os.execv(program or f"/bin/{name}", [name, *arguments])


def _split(name: str, words: list[str]) -> tuple[list[str], list[str]]:
    """Options and paths. The folder that `-t` names becomes the last path."""
    options: list[str] = []
    paths: list[str] = []
    target: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            paths += rest
        elif word in _TAKE_A_VALUE.get(name, ()):
            options += [word, next(rest, "")]
        elif word.startswith("--target-directory"):
            target = [word.partition("=")[2] or next(rest, "")]
        elif word[:1] != "-" or word == "-":
            paths.append(word)
        elif name in ("mv", "cp", "ln") and word[1] != "-" and "t" in word:
            flags, _, folder = word.partition("t")
            options += [flags] if flags != "-" else []
            target = [folder or next(rest, "")]
        else:
            options.append(word)
    return options, paths + target


def _has(options: list[str], letters: str, long: str) -> bool:
    return any(option == long or (option[:2] != "--" and set(letters) & set(option[1:])) for option in options)


def _stage(overlay: Overlay, name: str, options: list[str], paths: list[str]) -> list[str]:
    """Brings what the program will touch to the upper layer, and returns its arguments."""
    if name == "mkdir":
        for path in paths:
            os.makedirs(path, exist_ok=True)
        # For real as well: the shell may go on to `cd` there.
        return ["-p", "--", *(overlay.locate(path).path or "/" for path in paths)]
    if name == "rmdir":
        for path in paths:
            os.rmdir(path)
        raise SystemExit(0)
    if name == "rm":
        recursive = _has(options, "rR", "--recursive")
        return [*options, "--", *(_doomed(overlay, path, recursive) for path in paths)]
    if name in ("touch", "tee") or not paths:
        return [*options, "--", *(overlay.to_change(path) for path in paths)]
    *sources, target = paths if len(paths) > 1 or name != "ln" else [*paths, "."]
    symbolic = name == "ln" and _has(options, "s", "--symbolic")
    into = os.path.isdir(target) and not _has(options, "Tn" if name == "ln" else "T", "--no-target-directory")
    for source in sources:
        landing = os.path.join(target, os.path.basename(source.rstrip("/"))) if into else target
        _make_room(overlay, source, overlay.locate(landing, follow=name == "cp"))
    real_target = overlay.writable(overlay.locate(target, follow=into or name == "cp"))
    if symbolic:
        return [*options, "--", *sources, real_target]
    return [*options, "--", *(_source(overlay, name, source) for source in sources), real_target]


def _doomed(overlay: Overlay, path: str, recursive: bool) -> str:
    """Leaves an empty stand-in for `rm` to remove, in place of the user's file or folder."""
    place = overlay.locate(path, follow=False, missing_ok=True)
    if os.path.basename(path.rstrip("/")) in (".", "..", ""):
        return "."  # which rm refuses
    if place.straight or not place.lower:
        return overlay.real(place)
    real = overlay.writable(place if S_ISDIR(place.lower) else place._replace(lower=0))
    if not S_ISDIR(place.mode) and not place.upper:
        open(real, "wb").close()
    if recursive or not S_ISDIR(place.mode):
        overlay.hide(place)
    return real


def _make_room(overlay: Overlay, source: str, landing: Place) -> None:
    """Copies up what the source would land on, so that the program decides as it would have."""
    if landing.lower and not landing.straight:
        overlay.writable(landing)
        if S_ISDIR(landing.mode) and os.path.isdir(source):
            for name in os.listdir(source):
                _make_room(overlay, os.path.join(source, name), overlay.child(landing, name))


def _source(overlay: Overlay, name: str, path: str) -> str:
    place = overlay.locate(path, follow=False)
    if name == "cp":
        last = os.path.basename(path.rstrip("/"))
        if last == "." or S_ISDIR(place.mode):
            return overlay.to_read(path) + ("/." if last == "." else "")
        return overlay.real(place)
    real = overlay.whole(place)
    if name == "mv":
        overlay.hide(place)
    return real
