"""The stores' command-line programs. A command runs only if it is known to read, or to copy to a local path."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from instep.records.folders import TrainingFolder, write_whole
from instep.records.plan import Plan


class Program(NamedTuple):
    """Patterns for one word each."""

    reads: str
    copies: str
    remote: str  # how a remote path starts
    groups: str = ""  # the commands that a further one follows
    service: str = ""  # where a program does much else, the command that leads to its store


PROGRAMS = {
    "aws": Program(
        r"ls|presign|wait|(get|list|head|select)-[a-z0-9-]+", "cp|sync", "s3://", service="s3|s3api|s3control"
    ),
    "gsutil": Program(
        "ls|cat|du|stat|hash|get|list|signurl",
        "cp|rsync",
        "(gs|s3)://",
        "acl|defacl|iam|cors|label|lifecycle|versioning",
    ),
    "gcloud": Program(
        "ls|cat|du|hash|list|describe|get-iam-policy|sign-url",
        "cp|rsync",
        "(gs|s3)://",
        "objects|buckets|folders",
        "storage",
    ),
    "s5cmd": Program("ls|cat|du|head|select|presign", "cp|sync", "s3://"),
    "s3cmd": Program("ls|la|du|info|get|signurl", "sync", "s3://"),
    "rclone": Program(
        "ls|lsd|lsf|lsl|lsjson|cat|size|tree|about|check|md5sum|sha1sum|hashsum|listremotes|config|obscure",
        "copy|copyto|sync",
        "(?!-|https?://)[^/]*:",
    ),
    "mc": Program("ls|cat|head|du|stat|tree|diff|get|list|alias|config|ready|ping", "cp|mirror", "", "tag"),
    "azcopy": Program("list|ls|login|logout|env", "copy|cp|sync", "https?://"),
    "az": Program(
        "(list|show|download)(-[a-z-]+)?|exists|url|generate-sas",
        "copy",
        "https?://",
        "account|keys|blob|container|directory|file|fs|share|metadata",
        "storage",
    ),
}
# Options known to take no value. The word after any other may be its value, and so is never trusted as a destination.
_SWITCHES = {
    *("-m", "-r", "-R", "-q", "-v", "-P", "--recursive", "--quiet", "--verbose", "--progress", "--no-progress"),
    *("--only-show-errors", "--no-sign-request", "--delete", "--force", "--overwrite", "--"),
    *("-d", "--destination"),  # what follows these of az's is the destination itself
}
# The first takes several values, and the second deletes what it has downloaded.
_NEVER_ONLY_READS = {"--grants", "--delete-after-fetch"}
_START = "import sys; sys.path.append(sys.argv.pop(1)); from instep.probe.sandbox.object_stores.programs import main"


def _launcher(plan: Plan) -> list[str]:
    packages = str(Path(__file__).parents[4])
    return [sys.executable, "-I", "-S", "-c", f"{_START}; main()", packages, plan.folder]


def add_guards(plan: Plan, search_path: str) -> None:
    """Only for those that are installed, as scripts ask `command -v aws`."""
    for name in PROGRAMS:
        guard = plan.files.programs / name
        if not guard.exists() and shutil.which(name, path=search_path):
            draft = guard.with_name(f".{name}-{os.urandom(4).hex()}")
            write_whole(draft, f'#!/bin/sh\nexec {shlex.join([*_launcher(plan), name])} "$@"\n')
            draft.chmod(0o755)
            draft.replace(guard)


def guarded(plan: Plan, words: Any) -> Any:
    """A subprocess's arguments. A program that is named by its path would pass the guards on PATH by."""
    if isinstance(words, (list, tuple)) and words:
        folder, name = os.path.split(os.fsdecode(words[0]))
        if name in PROGRAMS and folder not in ("", str(plan.files.programs)) and shutil.which(words[0]):
            return [*_launcher(plan), *words]
    return words


def _operands(words: Sequence[str], commands: str = "") -> list[str]:
    """The words that are neither options nor, unless they are among the `commands`, possibly an option's value."""
    found = []
    for before, word in zip(["", *words], words, strict=False):
        follows_option = _is_option(before) and "=" not in before and before not in _SWITCHES
        if not _is_option(word) and (not follows_option or (commands and re.fullmatch(commands, word))):
            found.append(word)
    return found


def _is_option(word: str) -> bool:
    return word.startswith("-") and word != "-"


def only_reads(name: str, words: Sequence[str]) -> bool:
    program = PROGRAMS[name]
    if program.service:
        starts = [place for place, word in enumerate(words) if re.fullmatch(program.service, word)]
        if not starts:
            return True
        words = words[starts[0] + 1 :]
    if _NEVER_ONLY_READS.intersection(words):
        return False
    operands = _operands(words, f"{program.reads}|{program.copies}")
    command = next((word for word in operands if not re.fullmatch(program.groups, word)), None)
    if command is None:
        return all(map(_is_option, words))  # such as --version
    if re.fullmatch(f"{program.reads}|help|version", command):
        return True
    if not re.fullmatch(program.copies, command):
        return False
    remote = program.remote or f"({'|'.join(map(re.escape, _minio_aliases(words)))})(/|$)"
    places = [place for place, word in enumerate(words) if re.match(remote, word.removeprefix("--destination="))]
    if not places:  # mc and az have other ways to name a remote path
        return name in ("gsutil", "gcloud", "rclone")
    return bool(_operands(words[places[-1] + 1 :]))


def _minio_aliases(words: Sequence[str]) -> list[str]:
    """To mc, `name/folder` is remote if it has an alias of that name, and local otherwise."""
    if "MC_CONFIG_ENV_FILE" in os.environ or any(word.startswith(("-C", "--config-dir")) for word in words):
        return [word.partition("/")[0] for word in words if word[:1].isalpha()]
    aliases = [name.removeprefix("MC_HOST_") for name in os.environ if name.startswith("MC_HOST_")]
    settings = Path(os.environ.get("MC_CONFIG_DIR", "~/.mc"), "config.json").expanduser()
    return [*aliases, *(json.loads(settings.read_bytes()).get("aliases", []) if settings.exists() else [])] or ["s3"]


def main() -> None:
    folder, program, *words = sys.argv[1:]
    files, name = TrainingFolder(Path(folder)), os.path.basename(program)
    if only_reads(name, words):
        elsewhere = [entry for entry in os.get_exec_path() if Path(entry).resolve() != files.programs.resolve()]
        if not (real := shutil.which(program, path=os.pathsep.join(elsewhere))):
            print(f"{name}: not found", file=sys.stderr)
            sys.exit(127)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execv(real, [real, *words])
    # Other words may hold secrets.
    commands = [word for word in _operands(words)[:2] if re.fullmatch(r"[a-z][a-z0-9-]*", word)]
    what = " ".join([name, *commands, *[word for word in words if word.startswith(("s3://", "gs://"))][-1:]])
    files.note_held_back(what)
    print(f"instep held back: {what}", file=sys.stderr)
    if {"-", "-I", "pipe", "rcat"}.intersection(words):  # or the program that feeds it would fail
        while sys.stdin.buffer.read(1 << 20):
            pass
