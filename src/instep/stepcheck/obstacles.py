"""What keeps a training from being compared at all."""

from dataclasses import dataclass

from instep.records.setups import Training
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.sides import Side


@dataclass(frozen=True)
class Broken:
    """A training that did not end well."""

    side: str  # "candidate" or "reference"
    training: Training


@dataclass(frozen=True)
class UnevenSteps:
    """The candidate ended well, but its ranks made different numbers of steps."""

    training: Training


@dataclass(kw_only=True)
class Obstacle(Evidence):
    stage = "control"
    weight = "undecided"


@dataclass(kw_only=True)
class Unsupported(Obstacle):
    """The probe can't vouch for this kind of training."""

    cause = "unsupported"

    what: str


@dataclass(kw_only=True)
class Unwatched(Obstacle):
    """A probe that saw less than it must can neither pass a training nor blame it."""

    cause = "unsupported"

    functions: tuple[str, ...]


@dataclass(kw_only=True)
class NoTraining(Obstacle):
    """The probe saw none."""

    cause = "nothing-learned"


@dataclass(kw_only=True)
class RanksMissing(Obstacle):
    """Fewer ranks trained than were started."""

    cause = "nothing-learned"

    trained: int
    started: int
    under_keras: bool


@dataclass(frozen=True)
class Obstructed:
    training: Training
    obstacle: Obstacle


Stopped = Broken | UnevenSteps | Obstructed


def ranks_diverge(stopped: Stopped) -> bool:
    is_candidate = isinstance(stopped, Broken) and stopped.side == "candidate"
    return isinstance(stopped, UnevenSteps) or (is_candidate and stopped.training.status == "diverged")


def of_candidate(training: Training) -> Stopped | None:
    side, ranks = Side(training.traces), training.setup.ranks
    if side.facts.unsupported:
        return Obstructed(training, Unsupported(what=side.facts.unsupported[0]))
    if stopped := of_any_side("candidate", training):
        return stopped
    if not side.traces:
        return Obstructed(training, NoTraining())
    if len({len(trace.steps) for trace in side.traces}) > 1:
        return UnevenSteps(training)
    header = side.traces[0].header
    if side.world < header.world or side.world == 1 < ranks:
        started, under_keras = max(ranks, header.world), header.is_keras
        return Obstructed(training, RanksMissing(trained=side.world, started=started, under_keras=under_keras))
    return None


def of_any_side(side: str, training: Training) -> Stopped | None:
    if missing := Side(training.traces).facts.missing_patches:
        return Obstructed(training, Unwatched(functions=missing))
    return None if training.ok else Broken(side, training)
