"""How a script that starts its own ranks is given another number of them: only through what it takes as arguments."""

import re
from typing import NamedTuple

from instep.records.setups import Training

_LIKELY = re.compile(r"world|proc|gpu|rank|replica|device")
_MOST_WAYS = 3


class Way(NamedTuple):
    option: str | None = None  # of the script's command line
    argument: int | None = None  # a place among those that `spawn` passes on


def ways_to_count(candidate: Training) -> list[Way]:
    """Whatever held the candidate's number. Names only order them: the process group that is asked for decides."""
    ranks, files = len(candidate.traces), candidate.files
    options = [name for name, value in files.messages("options").get(0, {}).items() if value == ranks]
    likely = [Way(name) for name in options if _LIKELY.search(name)]
    arguments = [Way(argument=place) for place in files.messages("spawn").get(0, [])]
    return [*likely, *arguments, *(Way(name) for name in options if not _LIKELY.search(name))][:_MOST_WAYS]
