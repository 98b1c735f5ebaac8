"""Sees the whole numbers among the script's own command-line options."""

from __future__ import annotations

import sys
from typing import Any

from instep.probe import frames
from instep.probe.hooks import wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.events import OptionsParsed

_LAUNCHERS = ("torch.distributed.run", "accelerate.commands.accelerate_cli")


def install(session: Session) -> None:
    def parse(original: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = original(parser, *args, **kwargs)
        names = {
            max(action.option_strings, key=len): action.dest for action in parser._actions if action.option_strings
        }
        given = {
            option: value for option, name in names.items() if type(value := getattr(namespace, name, None)) is int
        }
        callers = {frame.f_globals.get("__name__") for frame in frames.outwards(sys._getframe())}
        if given and callers.isdisjoint(_LAUNCHERS):
            for option, value in session.events.send(OptionsParsed(given)).values.items():
                setattr(namespace, names[option], value)
        return namespace, rest

    wrap_once_imported("argparse:ArgumentParser.parse_known_args", parse, optional=True)
