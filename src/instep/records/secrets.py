"""Replaces secrets by `***`, in text, in records and in errors."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache
from typing import Any, Self, TypeVar, cast
from urllib.parse import quote, quote_plus, unquote

from instep.records import secret_rules
from instep.records.secret_rules import Named

T = TypeVar("T")

MASK = "***"
_LONG = 8  # characters from which on a secret, or a piece of one, doesn't turn up by chance
# Fields that programs and later runs go by.
_IDENTIFIERS = {"case", "check", "cause", "stage", "severity", "metric", "tensor", "tensors", "name", "axis"}


class Concealer:
    """Knows some secrets by their values, and others by their shapes."""

    def __init__(self, found: Iterable[Named] = ()) -> None:
        self.found = list(dict.fromkeys(found))
        anywhere = {form for _, value in self.found if not secret_rules.is_plain(value) for form in _forms(value)}
        self._long = sorted((form for form in anywhere if len(form) >= _LONG), key=len, reverse=True)
        self._patterns = [
            re.compile(rf"(?<![^\W_])(?<!\d\.)({re.escape(form)})(?![^\W_])") for form in anywhere if len(form) < _LONG
        ]
        # A plain word counts only after its name: a password `test` must leave "test accuracy" alone.
        self._patterns += [
            re.compile(rf"(?i:{_spellings(name)})[\\'\" ,:=]+({re.escape(value)})(?!\w)")
            for name, value in self.found
            if name and len(value) > 3 and secret_rules.is_plain(value)
        ]

    @classmethod
    def of(cls, words: Sequence[str] = (), env: Mapping[str, str] | None = None, known: Iterable[Named] = ()) -> Self:
        """For the secrets in a program's arguments, its variables and this process's, and for those `known` as such."""
        found = [*secret_rules.in_settings(words, env or {}), *_inherited(tuple(os.environ.items()))]
        for name, value in known:
            found += [(name, value), *secret_rules.in_text(value)]
        return cls(found)

    def text(self, text: str) -> str:
        for form in self._long:
            text = text.replace(form, MASK)
        for pattern in (*self._patterns, *secret_rules.SHAPES):
            text = pattern.sub(_masked, text)
        return text

    def excerpt(self, text: str) -> str:
        """For text that may have been cut in the middle of a secret, at its ends or at an ellipsis."""
        pieces = self.text(text).split("...")
        for form in self._long:
            pieces = [_without_stump(_without_stump(piece, form)[::-1], form[::-1])[::-1] for piece in pieces]
        return "...".join(pieces)

    def words(self, words: Sequence[str]) -> list[str]:
        """A program's arguments."""
        after_name = [
            (name, word) in self.found and len(word) > 3 for name, word in zip(["", *words], words, strict=False)
        ]
        return [MASK if named else self.text(word) for named, word in zip(after_name, words, strict=True)]

    def record(self, value: T) -> T:
        """A copy of a dataclass, list or dictionary, in which only identifiers and keys are left as they are."""
        copy: Any = value
        if isinstance(value, str) and not isinstance(value, Enum):
            copy = self.excerpt(value)
        elif isinstance(value, list):
            copy = [self.record(item) for item in value]
        elif isinstance(value, dict):
            copy = {key: self.record(item) for key, item in value.items()}
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value) if field.name not in _IDENTIFIERS)
            copy = dataclasses.replace(value, **{name: self.record(getattr(value, name)) for name in names})
        return cast(T, copy)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """An error leaves the block with no secret in its message, or in those of the errors behind it."""
        try:
            yield
        except Exception as raised:
            error: BaseException | None = raised
            seen = []
            while error and error not in seen:
                seen.append(error)
                error.args = tuple(self.record(part) if isinstance(part, str) else part for part in error.args)
                if isinstance(error, OSError) and error.filename:
                    error.filename = self.text(str(error.filename))
                error = error.__cause__ or error.__context__
            raise


def conceal_text(text: str) -> str:
    """A command or a name, without the secrets that it shows to be such."""
    return Concealer(secret_rules.in_text(text)).text(text)


def distinct(names: Iterable[str]) -> list[str]:
    """Numbers the names that differed only in their secrets."""
    counts: dict[str, int] = {}
    numbered = []
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        numbered.append(f"{name} #{counts[name]}" if counts[name] > 1 and MASK in name else name)
    return numbered


@lru_cache(maxsize=1)
def _inherited(variables: tuple[Named, ...]) -> list[Named]:
    found = [secret for _, value in variables for secret in secret_rules.by_shape(value)]
    return found + [variable for variable in variables if secret_rules.is_secret(*variable)]


def _forms(secret: str) -> set[str]:
    """The secret as it is, as Python, JSON, shells and URLs quote it, and its long lines."""
    escaped = quote(secret, safe="", errors="replace"), quote_plus(secret, errors="replace"), unquote(secret)
    quoted = repr(secret)[1:-1], json.dumps(secret)[1:-1], secret.replace("'", "'\"'\"'")
    lines = (line.strip() for line in secret.splitlines() if len(line.strip()) >= 2 * _LONG)
    return {form for form in (secret, secret.strip(), *escaped, *quoted, *lines) if not secret_rules.is_plain(form)}


def _spellings(name: str) -> str:
    """argparse prints `--api-key` as `api_key`."""
    return "[-_.]".join(map(re.escape, re.split("[-_.]", name.lstrip("-+"))))


def _masked(found: re.Match[str]) -> str:
    return found.string[found.start() : found.start(1)] + MASK + found.string[found.end(1) : found.end()]


def _without_stump(piece: str, secret: str) -> str:
    """The piece without the start of the secret at its end."""
    place = max(0, len(piece) - len(secret)) - 1
    while (place := piece.find(secret[:_LONG], place + 1)) >= 0:
        if secret.startswith(piece[place:]):
            return piece[:place] + MASK
    return piece
