"""The lines of the findings that need no search."""

from instep.records.computation import Line
from instep.records.trace import Act, Called
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.places.place import Place
from instep.stepcheck.rules.clipping import ClippedOtherwise
from instep.stepcheck.rules.engines import ClippedInVain, DividedTwice
from instep.stepcheck.rules.metrics import FigureDiffers
from instep.stepcheck.rules.randomness import SameOrder
from instep.stepcheck.rules.sharding import NotSharded, Overlap, WorkersRepeat
from instep.stepcheck.rules.teams import BatchesDiffer
from instep.stepcheck.rules.unsynced import ClippedApart, NotSynced
from instep.stepcheck.sides import Side

# Lightning adds these to a figure's name.
_SUFFIXES = ("_epoch", "_step")


def known_place(found: Evidence, candidate: Side) -> Place | None:
    called = [one for trace in candidate.traces for one in trace.called]
    wanted = _acts(found, candidate)
    line = next((_line(one) for act in wanted for one in called if (one.act, one.name) == act), None)
    # Where a framework runs the loop, all happens within one line of the script's, which says nothing.
    is_the_loop = any(one.act == "updates" and _line(one) == line for one in called)
    return Place(lines=(line,)) if line and not is_the_loop else None


def _acts(found: Evidence, candidate: Side) -> list[tuple[Act, str]]:
    loaders = {epoch[0].loader for epoch in candidate.epochs}
    loader = loaders.pop() if len(loaders) == 1 else ""
    match found:
        case NotSynced(reason="wrapper-bypassed"):
            return [("calls-the-model", "")]
        case SameOrder():
            return [("reads-a-batch", loader)]
        case NotSharded() | Overlap() | WorkersRepeat() | BatchesDiffer():
            return [("makes-the-loader", loader)]
        case ClippedOtherwise() | ClippedApart() | ClippedInVain():
            return [("clips", "")]
        case DividedTwice():
            return [("starts-the-backward-pass", "")]
        case FigureDiffers(metric=str(name)):
            return [("logs", one) for one in (*map(name.removesuffix, _SUFFIXES), name)]
    return []


def _line(called: Called) -> Line:
    return Line(called.file, called.line)
