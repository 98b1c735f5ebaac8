"""Whether the checkpoints give each rank its parts of a model back, as it held them at one step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from instep.gates.reload import ROUNDED, SAME, concluded, not_finite, wrapper_note
from instep.gates.wholes import Wholes, assembled, unplaced
from instep.launch.training import count_ranks
from instep.probe.checkpoints import HALVED, MOST_STATES, RESTORED, Part, gap
from instep.records.results import CheckResult, Figure, Finding, Verdict

Run = list[list[Part]]  # by rank

_UNREADABLE = "checkpoint-unreadable"
_SAVE_ALL = (
    "Save with torch.distributed.checkpoint, under names that mean one tensor on all ranks, or have every rank write "
    "a file of its own. For one file, have every rank call get_model_state_dict with full_state_dict=True."
)


@dataclass
class _Checkpoint:
    """The files that hold a model as it was at one step."""

    then: Run
    now: Run  # what each rank loaded from them
    found: list[set[str]] = field(init=False)  # by rank: the tensors that came back

    def __post_init__(self) -> None:
        self.found = [
            {name for now in loaded for then in saved for name in now.agreeing(then)}
            for loaded, saved in zip(self.now, self.then, strict=True)
        ]

    @property
    def title(self) -> str:
        files = sorted({now.file for rank in self.now for now in rank})
        return files[0] + f" and {len(files) - 1} more" * (len(files) > 1)

    def given(self, rank: int) -> set[str]:
        return {name for now in self.now[rank] for name in now.tensors if name not in now.missing}

    def lost(self) -> dict[int, list[str]]:
        anywhere = set().union(*map(self.given, range(len(self.now))))
        lost = {}
        for rank, saved in enumerate(self.then):
            # Running statistics may be any rank's, and a stage may have built layers that only another one uses.
            excused = {name for then in saved for name in then.tensors if name not in then.places} & anywhere
            if self.now[rank] and saved[0].piped:
                excused |= {name for now in self.now[rank] for name in now.missing} & anywhere
            names = dict.fromkeys(name for then in saved for name in then.tensors)
            lost[rank] = [name for name in names if name not in self.found[rank] and name not in excused]
        return {rank: names for rank, names in lost.items() if names}

    def is_of_other_weights(self) -> bool:
        """As an average of them is: some tensor in it is no rank's."""
        weights = {name for rank in self.then for then in rank for name in then.places}
        return bool((weights & set().union(*map(self.given, range(len(self.now))))).difference(*self.found))


def judge_parts(saved: Run, reloaded: Run, *, cut_off: bool = False) -> CheckResult:
    """On as many ranks. `cut_off`: the oldest files were not opened."""
    result = CheckResult(check="reload", verdict=Verdict.PASS, summary="")
    _unreadable(result, reloaded)
    partly_read = {part.file for rank in reloaded for part in rank if part.error and part.cause != _UNREADABLE}
    for model, name in {then.model: then.name for rank in saved for then in rank}.items():
        then, now = _of(model, saved), _of(model, reloaded)
        loaded = [[each for each in rank if each.tensors and each.file not in partly_read] for rank in now]
        if files := dict.fromkeys(each.file for rank in loaded for each in rank if not _is_finite(each)):
            result.findings += map(not_finite, files)
            continue
        checkpoints = list(_checkpoints(result, then, loaded))
        checkpoints = checkpoints[: min(MOST_STATES, max(1, len(checkpoints) - cut_off))]
        has_a_whole_one = any(not checkpoint.lost() for checkpoint in checkpoints)
        for checkpoint in checkpoints:
            _judge(result, name, checkpoint, now, has_a_whole_one)
        if not any(loaded) and not result.findings:
            result.details.append(f"No checkpoint was found to hold the model {name}.")
    return _concluded(result, "")


def _of(model: int, run: Run) -> Run:
    return [[part for part in rank if part.model == model] for rank in run]


def _at(step: int, run: Run) -> Run:
    return [[part for part in rank if part.step == step] for rank in run]


def _unreadable(result: CheckResult, reloaded: Run) -> None:
    """A rank may be unable to unpickle what another one wrote, but a shard that one rank misses is missing."""
    failed = [{part.file: part for part in rank if part.error} for rank in reloaded]
    for file, part in {file: part for each in failed for file, part in each.items()}.items():
        if part.cause == _UNREADABLE and not all(file in each for each in failed):
            continue
        if not part.cause:
            result.details.append(f"{file} is not judged: {part.error}.")
            continue
        hint = "Have every rank save, under a name that is changed to the final one once all have finished."
        message = f"{file} doesn't load in a fresh process: {part.error}."
        result.findings.append(Finding(cause=part.cause, stage="init", message=message, hint=hint))


def _is_finite(now: Part) -> bool:
    return all(math.isfinite(number) for name in now.loaded for number in now.tensors[name])


def _checkpoints(result: CheckResult, saved: Run, loaded: Run) -> Iterator[_Checkpoint]:
    """The latest first. A file belongs to the steps with which most of its trained tensors agree."""
    steps = sorted(set.intersection(*({then.step for then in rank} for rank in saved)), reverse=True)
    by_step = {step: _at(step, saved) for step in steps}
    states: dict[tuple[str, str], list[tuple[int, Part]]] = defaultdict(list)
    for rank, parts in enumerate(loaded):
        for now in parts:
            states[now.file, now.state].append((rank, now))
    fitting: dict[int, Run] = defaultdict(lambda: [[] for _ in loaded])
    owners: list[list[int]] = []
    for tries in states.values():
        scores = {
            step: [len(now.loaded & set().union(*map(now.agreeing, then[rank]))) for rank, now in tries]
            for step, then in by_step.items()
        }
        best = max(map(sum, scores.values()), default=0)
        owners.append([step for step in steps if best and sum(scores[step]) == best])
        for step in owners[-1]:
            for (rank, now), score in zip(tries, scores[step], strict=True):
                # Where every rank's try fails in part, the shards are wrong. Otherwise it is another rank's file.
                if score or max(scores[step]) < len(now.loaded):
                    fitting[step][rank].append(now)
    found = {step: _Checkpoint(by_step[step], now) for step, now in fitting.items()}
    chosen = {max(own, key=lambda step: (not found[step].lost(), step)) for own in owners if own}
    yield from (found[step] for step in steps if step in chosen)
    known = {file for (file, _), own in zip(states, owners, strict=True) if own}
    for file in dict.fromkeys(file for file, _ in states if file not in known):
        result.details.append(f"{file} holds weights that the model never had when it was saved: it is not judged.")


def _judge(result: CheckResult, name: str, checkpoint: _Checkpoint, reloaded: Run, has_a_whole_one: bool) -> None:
    lost, title = checkpoint.lost(), checkpoint.title
    observed = _widest_gap(checkpoint.then, checkpoint.now)
    loaded = [now for rank in checkpoint.now for now in rank]
    if not lost and not all(map(_predicts_from_all, checkpoint.then, checkpoint.now)):
        observed = None
    is_only_missing = all(checkpoint.now[rank] and checkpoint.given(rank).isdisjoint(lost[rank]) for rank in lost)
    if not lost or (is_only_missing and observed is not None and observed <= _limit(loaded)):
        _compared(result, name, title, observed, loaded, [then for rank in checkpoint.then for then in rank])
    elif checkpoint.is_of_other_weights():
        result.details.append(f"{title} holds weights that {name} never had when it was saved: it is not judged.")
    elif is_only_missing and has_a_whole_one:
        result.details.append(f"{title} holds only a part of the model, and other files hold all: it is not judged.")
    elif all(_are_renamed(lost[rank], checkpoint.then[rank], reloaded[rank]) for rank in lost):
        rank = min(lost)
        result.details.append(f"Rank {rank}'s {lost[rank][0]} is saved under another name: {title} is not judged.")
    else:
        rank = min(lost)
        tensor, ranks = lost[rank][0], f"rank{'s' * (len(lost) > 1)} {', '.join(map(str, lost))}"
        what = "has other values for" if tensor in checkpoint.given(rank) else "lacks"
        message = (
            f"{title} doesn't hold all of {name}: it {what} {len(lost[rank])} of rank {rank}'s tensors, such as "
            f"{tensor}. No other file holds what {ranks} had then."
        )
        result.findings.append(
            Finding(
                cause="checkpoint-incomplete",
                stage="init",
                message=message,
                hint="" if is_only_missing else _SAVE_ALL,
                ranks=list(lost),
                tensor=tensor,
            )
        )


def _widest_gap(saved: Run, loaded: Run) -> float | None:
    """Between predictions. A rank that has loaded another's running statistics rightly predicts otherwise."""
    gaps = []
    for ours, theirs in zip(saved, loaded, strict=True):
        pairs = [(then, now) for then in ours for now in theirs if then.outputs and now.outputs]
        own = [(then, now) for then, now in pairs if now.agreeing(then) >= _buffers_given(now)]
        if pairs and not own and pairs[0][0].linked:  # and so do the ranks that get its activations
            return None
        gaps += [min(gap(then.outputs, now.outputs) for then, now in own)] if own else []
    return max(gaps, default=None)


def _predicts_from_all(saved: list[Part], loaded: list[Part]) -> bool:
    """A prediction is made from one file, and a rank's tensors may lie in several."""
    return all(any(now.agreeing(then) >= set(now.missing) for then in saved) for now in loaded if now.outputs)


def _buffers_given(now: Part) -> set[str]:
    return now.tensors.keys() - now.places.keys() - set(now.missing)


def _are_renamed(names: list[str], saved: list[Part], reloaded: list[Part]) -> bool:
    unnamed = [sketch for now in reloaded for sketch in now.unnamed]
    return all(
        any(gap(then.tensors.get(name, []), sketch) <= HALVED for then in saved for sketch in unnamed) for name in names
    )


def _limit(loaded: list[Part]) -> float:
    return ROUNDED if any(now.rounded for now in loaded) else SAME


def _compared(
    result: CheckResult, name: str, title: str, observed: float | None, loaded: list[Part], saved: list[Part]
) -> None:
    """For a checkpoint whose weights are right."""
    if observed is None:
        result.figures.append(Figure(f"{name}'s weights, from {title}", "the same", "the same", Verdict.PASS))
        has_outputs = any(now.outputs for now in loaded)
        own = (
            "no one file has the weights and buffers that a rank predicted with"
            if has_outputs
            else "no prediction was made from it"
        )
        reason = next((part.unpredicted for part in (*saved, *loaded) if part.unpredicted), own)
        if (detail := f"Only the weights of {name} were compared: {reason}.") not in result.details:
            result.details.append(detail)
    else:
        limit = _limit(loaded)
        verdict = Verdict.PASS if observed <= limit else Verdict.FAIL
        result.figures.append(Figure(f"{name}'s gap, from {title}", f"{observed:.1e}", f"at most {limit:.0e}", verdict))
        if verdict == Verdict.FAIL:
            message = f"Loaded from {title} in a fresh process, {name} predicts otherwise, by {observed:.2%}."
            result.findings.append(
                Finding(cause="predictions-differ", stage="init", message=message, observed=observed, limit=limit)
            )
    if all(now.wrapped for now in loaded) and not any(one.cause == "wrapper-names" for one in result.findings):
        result.findings.append(wrapper_note(loaded[0].file))


def judge_resized_parts(saved: Run, reloaded: Run) -> CheckResult:
    """On another rank count, for files that are known to be right on as many."""
    result = CheckResult(check="reload", verdict=Verdict.PASS, summary="")
    for model, name in {then.model: then.name for rank in saved for then in rank}.items():
        then, now = _of(model, saved), _of(model, reloaded)
        steps = sorted(set.intersection(*({part.step for part in rank} for rank in then)), reverse=True)
        wholes = {step: _wholes(_at(step, then)) for step in steps}
        judged = len(result.figures)
        for file in dict.fromkeys(part.file for rank in now for part in rank if part.tensors):
            if len(result.figures) < judged + MOST_STATES:
                _judge_resized(result, name, then, wholes, [[one for one in rank if one.file == file] for rank in now])
    if not result.figures and not result.details:
        result.details.append(f"No file holds whole tensors that fit the model on {count_ranks(len(reloaded))}.")
    result = _concluded(result, f", on {count_ranks(len(reloaded))} too")
    if result.verdict == Verdict.INCONCLUSIVE:
        result.summary = f"No checkpoint could be compared with the model on {count_ranks(len(reloaded))}"
        result.findings[-1].cause, result.findings[-1].message = "parts-unplaced", f"{result.summary}."
        result.findings[-1].hint = (
            "Keep the shards in DTensors or FSDP, under the same names on every count, and save them with "
            "torch.distributed.checkpoint or as a full state dict. Or leave `ranks` out."
        )
    return result


def _wholes(run: Run) -> Wholes:
    """Of the weights alone: buffers may rightly differ between the ranks."""
    places = [{name: place for part in rank for name, place in part.places.items()} for rank in run]
    tensors = [{name: part.tensors[name] for part in rank for name in part.places} for rank in run]
    return assembled(zip(tensors, places, strict=True))


def _judge_resized(result: CheckResult, name: str, saved: Run, wholes: dict[int, Wholes], tries: Run) -> None:
    parts = [now for rank in tries for now in rank if now.tensors]
    limit, odd = HALVED if any(now.rounded for now in parts) else RESTORED, []
    for state in dict.fromkeys(now.state for now in parts):
        loaded = [[now for now in rank if now.tensors and now.state == state] for rank in tries]
        theirs = _wholes(loaded)
        for step, ours in wholes.items() if all(loaded) else ():
            if not (odd := unplaced(ours, theirs)) and all(ours[key].matches(theirs[key], limit) for key in ours):
                everyone = [now for rank in loaded for now in rank]
                then = [part for rank in _at(step, saved) for part in rank]
                # Every rank was given the batch that rank 0 had.
                observed = _widest_gap(_at(step, saved)[:1] * len(loaded), loaded)
                _compared(result, name, parts[0].file, observed, everyone, then)
                return
    reason = f"the parts of {odd[0]} have no known place in a whole" if odd else "it doesn't give the whole model"
    result.details.append(f"{parts[0].file} is not judged on {count_ranks(len(tries))}: {reason}.")


def _concluded(result: CheckResult, where: str) -> CheckResult:
    predicted = all(figure.limit != "the same" for figure in result.figures)
    return concluded(result, f"the same {'predictions' if predicted else 'weights'} in a fresh process{where}")
