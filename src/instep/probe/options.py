"""The whole numbers among the script's own command-line options. A reference may get the global batch through one."""

from __future__ import annotations

import functools
import sys
from typing import Any

from instep.probe import frames
from instep.probe.events import OptionsParsed
from instep.probe.hooks import wrap_once_imported
from instep.probe.session import Session

_LAUNCHERS = ("torch.distributed.run", "accelerate.commands.accelerate_cli")


@functools.cache  # a script may load both frameworks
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

    def give(event: OptionsParsed) -> None:
        """As the script's user would on the command line."""
        option, value = session.reference.option or ("", 0)
        if option in event.values:
            event.values[option] = value
            session.facts.given_option = f"{option} {value}"

    if session.plan.is_reference and session.plan.controls.matched_batch_size:
        session.events.on(OptionsParsed, give)
    wrap_once_imported("argparse:ArgumentParser.parse_known_args", parse, optional=True)
