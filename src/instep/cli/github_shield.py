"""Under GitHub Actions, keeps what a training prints or writes from steering the runner."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"
_RUNNERS_FILES = (SUMMARY_VARIABLE, "GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_STATE")

# The runner obeys `::` at the start of a line, and its older `##[` anywhere. Each match ends before the last sign.
_COMMAND = re.compile(r"((?<![^\r\n])[^\S\r\n]*:(?=:)|##(?=\[))(.)")


def under_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def inert_text(text: str) -> str:
    return _COMMAND.sub(r"\1 \2", text)


def inert_document(content: str) -> str:
    """JSON, XML or HTML that reads as before, and is no command should it reach the log."""
    escape = r"\u{:04x}" if content.startswith("{") else "&#{};"
    return _COMMAND.sub(lambda found: found[1] + escape.format(ord(found[2])), content)


class _InertStream:
    """Only what goes to its `buffer` can still be a command."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(inert_text(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def inert_output() -> Iterator[None]:
    """The runner's `stop-commands` would not do: it reads stdout and stderr in no fixed order."""
    with ExitStack() as streams:
        if under_actions():
            streams.enter_context(redirect_stdout(cast(TextIO, _InertStream(sys.stdout))))
            streams.enter_context(redirect_stderr(cast(TextIO, _InertStream(sys.stderr))))
        yield


@contextmanager
def runners_files_withheld() -> Iterator[None]:
    """Trainings inherit the null device in their place, as a script that writes there expects the variables."""
    withheld = {name: os.environ[name] for name in _RUNNERS_FILES if name in os.environ}
    os.environ.update(dict.fromkeys(withheld, os.devnull))
    try:
        yield
    finally:
        os.environ.update(withheld)
