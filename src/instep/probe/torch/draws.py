"""Random numbers drawn inside a step: the candidate keeps its own, and the reference gets them, joined or in turn.

So noise (of a VAE, of diffusion) and randomly chosen batches don't depend on how the batch is split.
"""

from __future__ import annotations

import collections
import functools
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import torch

from instep.probe import frames, recorder
from instep.probe.hooks import when_imported, wrap
from instep.probe.torch import fetching, fingerprints, generators, shards
from instep.probe.torch.patches import is_real, patch
from instep.records.folders import TrainingFolder

_FUNCTIONS = ["rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal", "bernoulli"]
_FUNCTIONS += ["multinomial", "randperm", "poisson", "_standard_gamma", "_sample_dirichlet"]
_METHODS = ["normal_", "uniform_", "random_", "bernoulli_", "exponential_", "bernoulli", "multinomial"]
_NUMPY = ["rand", "randn", "randint", "random", "choice", "normal", "uniform", "standard_normal", "beta"]
_NUMPY += ["integers", "permutation"]
_NOT_THE_SCRIPTS = tuple(
    os.path.join("torch", *part) for part in (("nn", "init.py"), ("utils", "data"), ("_inductor",))
)
_UNLIKE_CHANCE = 8  # distinct values
_MOST_BYTES, _MOST_BYTES_AT_SET_UP = 256 * 2**20, 2**20


class _Draws:
    def __init__(self) -> None:
        self.kept: dict[str, list[Any]] = collections.defaultdict(list)
        self.steps: dict[str, set[int]] = collections.defaultdict(set)
        self.bytes = 0
        self.training = False
        self.rows = 0
        self.noise: list[int] = []
        self.marks: dict[str, int] | None = None  # the generators' states, when all draws so far were seen


_draws = _Draws()


def training_forward(rows: int, *, dropout: bool) -> None:
    _draws.training, _draws.rows = True, rows or _draws.rows
    _draws.marks = _draws.marks or generators.marks()
    if dropout:
        _draws.noise.append(_draws.marks.get("torch on the GPU", _draws.marks["torch"]))


def batch_delivered(batch: fetching.Fetched) -> None:
    _draws.marks = generators.marks()
    if batch.randomness is not None:
        recorder.current().fact("augmentation")
        _draws.noise.append(batch.randomness)
    if batch.random_collation:
        recorder.current().add_to_fact("unmatched_draws", "the loader's collate_fn")


def backward() -> None:
    _look_for_unseen_draws()
    _draws.marks = None


def step_ends() -> list[int]:
    noise, _draws.noise = _draws.noise, []
    return noise[:8]


def _look_for_unseen_draws() -> None:
    now = generators.marks()
    for name, mark in (_draws.marks or {}).items():
        if now[name] != mark and _draws.training:
            recorder.current().add_to_fact("unmatched_draws", f"a draw from `{name}` between batch and loss")


def _watched(name: str, original: Any) -> Any:
    def draw(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or fetching.active or not (site := _site(name)):
            return original(*args, **kwargs)
        if _draws.marks:
            _look_for_unseen_draws()
        before, value = _draws.marks, original(*args, **kwargs)
        _draws.marks = _draws.marks and generators.marks()
        if isinstance(value, torch.Tensor) and not is_real(value):
            return value
        if recorder.current().evaluated and not torch.is_grad_enabled():
            recorder.current().fact("random_evaluation")
        if recorder.current().plan.is_reference:
            return _replace(site, value)
        _keep(site, value)
        _note_noise(value, before)
        return value

    return draw


def _site(name: str) -> str | None:
    """The line that draws. What is drawn without gradients, as in an evaluation, is a series of its own."""
    caller = sys._getframe(2)
    if any(part in caller.f_code.co_filename for part in _NOT_THE_SCRIPTS):
        return None
    if not _draws.training and (name.endswith("_") or not frames.is_users(caller.f_code.co_filename)):
        return None  # a model's initial weights
    inside = f"{os.sep}torch{os.sep}"
    frame = next((outer for outer in frames.outwards(caller) if inside not in outer.f_code.co_filename), caller)
    quiet = not torch.is_grad_enabled() and inside not in caller.f_code.co_filename
    return f"{name} at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}{' without gradients' * quiet}"


def _keep(site: str, value: Any) -> None:
    size = getattr(value, "nbytes", 8) + 200
    if not _draws.training and (size > _MOST_BYTES_AT_SET_UP or len(_draws.kept[site]) > 64):
        return
    _draws.bytes += size
    if _draws.bytes > _MOST_BYTES:
        recorder.current().add_to_fact("unmatched_draws", site)
        return
    is_tensor = isinstance(value, torch.Tensor)
    _draws.kept[site].append(value.detach().to("cpu", copy=True) if is_tensor else pickle.loads(pickle.dumps(value)))
    _draws.steps[site].add(recorder.current().steps)


def _note_noise(value: Any, before: dict[str, int] | None) -> None:
    """A few coin tosses can agree by chance, so the generator's state stands for them where it is known."""
    if not (before and _draws.marks and len(getattr(value, "shape", ())) > 1 and len(value) == _draws.rows):
        return
    if (state := generators.drawn_between(before, _draws.marks)) is not None:
        _draws.noise.append(state)
    elif len(set(value.reshape(-1)[:64].tolist())) >= _UNLIKE_CHANCE:
        _draws.noise.append(fingerprints.of(value))


def _save() -> None:
    this = recorder.current()
    # Only what recurs belongs to the steps; the rest made the data or the model.
    sites = [
        site
        for site, steps in _draws.steps.items()
        if len(steps) >= this.steps / 2 and len(steps) >= min(2, this.steps)
    ]
    if sites and this.steps:
        this.fact("draws", sites)
        this.files.data("draws", this.rank, 0).write_bytes(pickle.dumps({s: _draws.kept[s] for s in sites}, protocol=4))


@functools.cache
def _candidates_draws() -> dict[str, collections.deque[list[Any]]]:
    """For each line that draws, its rounds: what every rank drew there the first time, the second time, and so on."""
    guide = recorder.current().guide
    paths = [TrainingFolder(Path(guide["source"])).data("draws", rank, 0) for rank in guide.get("draws", [])]
    ranks = [pickle.loads(path.read_bytes()) for path in paths]
    common = [site for site in (ranks[0] if ranks else ()) if all(site in rank for rank in ranks)]
    return {site: collections.deque(map(list, zip(*(rank[site] for rank in ranks), strict=False))) for site in common}


_aliases: dict[str, str] = {}


def _series(site: str) -> collections.deque[list[Any]] | None:
    theirs = _candidates_draws()
    if site not in theirs and site not in _aliases and _draws.training and recorder.current().guide["other_script"]:
        # In a refactored script the lines differ: the same functions are paired in order.
        free = [other for other in theirs if other not in _aliases.values() and other.split()[0] == site.split()[0]]
        _aliases[site] = free[0] if free else site
    return theirs.get(_aliases.get(site, site))


def _replace(site: str, own: Any) -> Any:
    this = recorder.current()
    rounds = _series(site) if this.guide.get("draws") else None
    if not rounds:
        return own
    guide, world = this.guide, this.header.world if this.header else 1
    parts = rounds[0]
    if guide["in_turn"]:
        served, parts = parts[: guide["merged"] * world], parts[guide["merged"] * world :]
        rounds[0] = parts
    else:
        served, parts = parts, []
    if not parts:
        rounds.popleft()
    mine = served[len(served) * this.rank // world : len(served) * (this.rank + 1) // world] or served[:1]
    value = _join(mine, own, widen=guide["widen"])
    if value is None:
        this.add_to_fact("unmatched_draws", site)
        return own
    this.add_to_fact("controls", "the ranks' random draws replayed")
    if not isinstance(own, torch.Tensor):
        return value
    if own.shape != value.shape:
        return value.to(own.device, own.dtype).requires_grad_(own.requires_grad)
    own.data.copy_(value)
    return own


def _join(parts: list[Any], own: Any, *, widen: bool) -> Any:
    """The ranks' draws as the one that the reference asked for, or None if it can't be made of them."""
    shape, first = tuple(getattr(own, "shape", ())), tuple(getattr(parts[0], "shape", ()))
    if shape == first and len({fingerprints.of(part) for part in parts}) == 1:
        return parts[0]
    concatenate = torch.cat if isinstance(own, torch.Tensor) else sys.modules["numpy"].concatenate
    for axis in range(len(shape) if len(shape) == len(first) else 0):
        others_agree = all(p.shape[:axis] + p.shape[axis + 1 :] == shape[:axis] + shape[axis + 1 :] for p in parts)
        if others_agree and sum(part.shape[axis] for part in parts) == shape[axis]:
            joined = concatenate(parts, axis)
            if axis == 0 and _draws.marks and (rows := [row for rank in shards.split(len(joined)) for row in rank]):
                joined = joined[sorted(range(len(rows)), key=rows.__getitem__)]
            return joined
    return concatenate(parts) if widen and shape and shape == first else None


def _watch_numpy(module: Any) -> None:
    class Generator(module.Generator):  # type: ignore[misc]
        """NumPy's own class can't be patched."""

    for name in _NUMPY:
        patch(module, name, functools.partial(_watched, f"numpy.random.{name}"))
        patch(Generator, name, functools.partial(_watched, f"numpy.random.{name}"))

    def default_rng(original: Any, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        own = frames.is_users(sys._getframe(2).f_code.co_filename)
        return Generator(made.bit_generator) if own else made

    wrap(module, "default_rng", default_rng)


def install() -> None:
    for name in _FUNCTIONS:
        patch(torch, name, functools.partial(_watched, f"torch.{name}"))
    for name in _METHODS:
        patch(torch.Tensor, name, functools.partial(_watched, f"Tensor.{name}"))
    when_imported("numpy.random", _watch_numpy)
    recorder.current().before_end.append(_save)
