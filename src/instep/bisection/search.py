"""Which commit to try next, and which one is to blame.

Only commits that descend from the good one are held against its trace. One of a side branch may lack a change that the
good one already has, and would take the blame for it. So a merge is searched afterwards, from where its branch began.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from instep.bisection.trials import UNCOMMITTED, Standard, State, Trial, Trials
from instep.errors import InputError
from instep.records.changes import Commit
from instep.runs.repository import Repository

_FETCH = "In a shallow clone, run `git fetch --unshallow`."


@dataclass(frozen=True)
class Span:
    """What is to be searched."""

    good: Commit
    bad: Commit
    fork: str  # their newest common ancestor, which is `good` itself unless it lies on another branch
    with_uncommitted: bool


@dataclass(frozen=True)
class Found:
    """With one suspect and a change, that commit made it. With none, nothing has changed."""

    suspects: list[Commit] = field(default_factory=list)  # the oldest first: skipped ones, then that of `change`
    change: Trial | None = None
    merges: list[Commit] = field(default_factory=list)  # that brought the suspect in, the innermost first
    branch_unsearched: bool = False  # the suspect is a merge, and which commit of its branch is at fault is open


@dataclass(frozen=True)
class NoStandard:
    """The good commit can't be compared with."""

    trial: Trial


def span_of(repository: Repository, good: str, bad: str | None) -> Span:
    """Without `bad`, it ends at HEAD and takes in the uncommitted changes."""
    old, new = (_named(repository, option, name) for option, name in (("--good", good), ("--bad", bad or "HEAD")))
    with_uncommitted = bad is None and bool(repository.uncommitted())
    if old == new and not with_uncommitted:
        raise InputError(
            f"--good and {'--bad' if bad else 'HEAD'} are both {old.short}. Give --good an earlier commit."
        )
    if (fork := repository.common_ancestor(old.id, new.id)) is None:
        raise InputError(f"{old.short} and {new.short} have no common ancestor here. {_FETCH}")
    if fork == new.id != old.id:
        raise InputError(f"The good commit {old.short} is later than the bad one, {new.short}. Swap them.")
    return Span(old, new, fork, with_uncommitted)


def _named(repository: Repository, option: str, name: str) -> Commit:
    if (commit := repository.commit(name)) is None:
        raise InputError(f"{option}: {repository.top} has no commit {name!r}. Check it with `git log`. {_FETCH}")
    return commit


def bisect(repository: Repository, span: Span, trials: Trials) -> Found | NoStandard:
    if isinstance(standard := trials.standard(span.good), Trial):
        return NoStandard(standard)
    found = _Search(repository, trials).along(span.fork, span.bad.id, standard)
    if found.change or not span.with_uncommitted:
        return found
    trial = trials.compare(UNCOMMITTED, standard)
    if trial.state == State.SAME:
        return Found()
    return Found([*found.suspects, UNCOMMITTED], trial if trial.state == State.CHANGED else None)


def narrow(length: int, state_at: Callable[[int], State]) -> range:
    """The places from after the last that is the same, up to the first that has changed, or else to the end."""
    low, high, tried = 0, length, set[int]()
    while open_places := [place for place in range(low, high) if place not in tried]:
        # Commits that can't run come in rows, so the next try keeps away from those that were skipped.
        rows = ([place for _, place in row] for _, row in groupby(enumerate(open_places), lambda at: at[1] - at[0]))
        longest = max(rows, key=len)
        place = longest[len(longest) // 2] if tried else length - 1
        tried.add(place)
        match state_at(place):
            case State.SAME:
                low = place + 1
            case State.CHANGED:
                high = place
    return range(low, min(high + 1, length))


@dataclass(frozen=True)
class _Search:
    repository: Repository
    trials: Trials

    def along(self, start: str, end: str, standard: Standard, *, start_is_same: bool = False) -> Found:
        parents = self.repository.parents_between(start, end)
        line = _line(start, end, parents)
        first = int(start_is_same or start == standard.commit.id)
        made: dict[int, Trial] = {}

        def state_at(place: int) -> State:
            made[place] = self.trials.compare(_named(self.repository, "--bad", line[first + place]), standard)
            return made[place].state

        left = [made[place] for place in narrow(len(line) - first, state_at)]
        found = Found([trial.commit for trial in left], left[-1] if left and left[-1].state == State.CHANGED else None)
        if not found.change or len(left) > 1 or len(parents.get(culprit := left[0].commit.id, ())) < 2:
            return found
        return self._within(found, parents[culprit], line[: line.index(culprit)], standard)

    def _within(self, merge: Found, parents: Sequence[str], same: Sequence[str], standard: Standard) -> Found:
        """`same` are the commits before the merge, whose maths is the standard's."""
        unsearched = False
        for tip in (parent for parent in parents if parent != same[-1]):
            fork = self.repository.common_ancestor(same[-1], tip)
            own = standard if fork in (*same, standard.commit.id) else self._standard(fork)
            found = self.along(fork, tip, own, start_is_same=True) if fork and own else None
            if found and found.change and len(found.suspects) == 1:
                return replace(found, merges=[*found.merges, *merge.suspects])
            unsearched = unsearched or found is None or bool(found.suspects)
        return replace(merge, branch_unsearched=unsearched)

    def _standard(self, fork: str | None) -> Standard | None:
        found = fork and self.trials.standard(_named(self.repository, "--good", fork))
        return found if isinstance(found, Standard) else None


def _line(start: str, end: str, parents: dict[str, list[str]]) -> list[str]:
    """From `start` to `end`, by first parents wherever they lead there."""
    line = [end]
    while line[-1] != start:
        line.append(next(parent for parent in parents[line[-1]] if parent in parents or parent == start))
    return line[::-1]
