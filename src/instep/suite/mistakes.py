"""pydantic's errors in the words of someone who wrote a suite file."""

import difflib
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from instep.suite.document import Document, Place

MAX_MISTAKES = 10
_MOST_READ = 200  # aliases can repeat one mistake tens of thousands of times
_WANTED = {
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "model_attributes_type": "a mapping of keys to values",
    "list_type": "a list",
    "tuple_type": "a list",
    "string_type": "text",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def explain(error: ValidationError, model: type[BaseModel], document: Document) -> str:
    """One line for each mistake, in the file's order."""
    problems = error.errors(include_url=False)[:_MOST_READ]
    unknown = {problem["loc"][:-1] for problem in problems if problem["type"] == "extra_forbidden"}
    found: dict[str, int] = {}
    for problem in problems:
        if problem["type"] == "missing" and problem["loc"][:-1] in unknown:
            continue  # most likely it is the misspelt one
        place = tuple(part for part in problem["loc"] if part != "[key]")
        if any(problem["loc"] == other["loc"][: len(problem["loc"])] != other["loc"] for other in problems):
            continue  # only repeats that something inside it is wrong
        found[document.located(place, _sentence(problem, place, model))] = document.line(place)
        if len(found) == MAX_MISTAKES:
            break
    return "\n".join(sorted(found, key=found.__getitem__))


def suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), known, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"It takes: {', '.join(known) or 'none'}."


def _sentence(problem: ErrorDetails, place: Place, model: type[BaseModel]) -> str:
    kind, subject = problem["type"], _subject(place)
    if kind == "extra_forbidden":
        key = str(place[-1])
        known = _keys_at(model, place[:-1])
        advice = "Put a space after the colon." if ":" in key else suggestion(key, known)
        advice = "It belongs to another `kind`." if key in known else advice
        return f"{_subject(place[:-1])} has no key `{key}`. {advice}"
    if kind == "missing":
        return f"{_subject(place[:-1])} needs `{place[-1]}`."
    if kind == "value_error":
        message = problem["msg"].removeprefix("Value error, ")
        return message if message[0].isupper() and message[-1] in ".?" else f"{subject} {message.rstrip('.')}."
    if kind in ("too_short", "string_too_short"):
        return f"{subject} is empty."
    given = problem["input"]
    start = str(given)[:60] + "..." * (len(str(given)) > 60)
    shown = {dict: "a mapping", list: "a list", type(None): "empty"}.get(type(given), f"`{start}`")
    if kind in _WANTED:
        quote = " If it is text, put it in quotes." if kind == "string_type" and given else ""
        return f"{subject} must be {_WANTED[kind]}, not {shown}.{quote}"
    return f"{subject} {problem['msg'].replace('Input should', 'must').replace('String should', 'must')}, not {shown}."


def _subject(place: Place) -> str:
    if not place:
        return "the suite"
    if isinstance(place[-1], str):
        return f"`{place[-1]}`".replace("\0", "\\0") if place[-1] else "an empty key"
    return "the case" if place[:-1] == ("cases",) else f"item {place[-1] + 1} of {_subject(place[:-1])}"


def _keys_at(model: type[BaseModel], place: Place) -> list[str]:
    models = [model]
    for part in place:
        fields = [each.model_fields[str(part)] for each in models if part in each.model_fields]
        # An index, or the name of a metric, leads to the same model as its list or mapping.
        models = [inner for field in fields for inner in _models_in(field.annotation)] or models
    return list(dict.fromkeys(name for each in models for name in each.model_fields))


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
