"""Gives a reference the global batch through the script's own option, as its user would on the command line."""

from __future__ import annotations

from instep.probe.session import Session
from instep.probe.torch.events import OptionsParsed


def install(session: Session) -> None:
    def give(event: OptionsParsed) -> None:
        option, value = session.reference.option or ("", 0)
        if option in event.values:
            event.values[option] = value
            session.facts.given_option = f"{option} {value}"

    session.events.on(OptionsParsed, give)
