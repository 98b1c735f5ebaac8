"""Changes each permutation that the sides could not share. One that only shuffles a batch then changes no gradient."""

from __future__ import annotations

from instep.probe.session import Session
from instep.probe.torch.events import Draw
from instep.records.facts import PERMUTATIONS


def install(session: Session) -> None:
    def roll(event: Draw) -> None:
        if event.function in PERMUTATIONS and event.site in session.facts.unmatched_draws:
            event.value = event.value[[*range(1, len(event.value)), 0]]

    session.events.on(Draw, roll)
