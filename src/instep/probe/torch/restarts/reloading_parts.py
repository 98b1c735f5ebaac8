"""In the fresh process, for models that are spread over ranks: each rank loads its own parts of each checkpoint.

That happens after the model's first step, when every rank is there and nothing is gathered or under way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from instep.library.gpus import own_gpu
from instep.library.ranks import gather
from instep.probe import checkpoints
from instep.probe.checkpoints import MOST_FILES, MOST_STATES, Part, gap
from instep.probe.session import Session
from instep.probe.torch.placements import Shard
from instep.probe.torch.restarts import calls, contents, rank_files, stored
from instep.probe.torch.restarts.layout import Layout
from instep.probe.torch.restarts.parts import Parts, Stepping, sketch_of
from instep.records.folders import TrainingFolder


@dataclass
class _Found:
    part: Part
    values: dict[str, Any]


class ReloadingParts:
    def __init__(self, session: Session, layout: Layout) -> None:
        self._files, self._recorder, self._layout = session.files, session.recorder, layout
        self._facts = session.facts
        self._source = TrainingFolder(Path(session.plan.saved_by))
        self._saved_ranks = len(self._source.numbers("end"))
        self._models: list[nn.Module] = []
        self._stepping = Stepping(session, layout, self._try)

    @property
    def _on_as_many(self) -> bool:
        return self._saved_ranks == self._recorder.world

    def forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._recorder.steps and (model := calls.unwrapped(module)) not in self._models:
            self._stepping.expect(len(self._models), model)
            self._models.append(model)
        return calls.run(module, args, kwargs)

    @torch.no_grad()
    def _try(self, number: int, model: nn.Module) -> None:
        parts = Parts(number, model, self._layout)
        parts.drop_gathered()
        built = parts.record()
        rank = self._recorder.rank if self._on_as_many else 0
        saved = [each for each in checkpoints.read(self._source, rank, Part) if each.model == built.model]
        fresh = {name: shard.local.clone() for name, shard in parts.shards().items()}
        files, errors = self._opened()
        found = [_Found(_unread(built, file, error), {}) for file, error in errors.items()]
        for file, content in files.items():
            try:
                found += self._loaded(parts, file, content, fresh)
            except Exception as error:
                found.append(_Found(_unread(built, file, error), {}))
        has_all = any(one.part.agreeing(then) >= set(built.trained) for one in found for then in saved)
        if self._on_as_many and not has_all:
            found += [_Found(_unnamed(parts, built, content), {}) for content in files.values()]
        obstacle = parts.obstacle()
        if not self._on_as_many and (built.linked or any(then.linked for then in saved)):
            obstacle = obstacle or "its inputs and outputs may be cut otherwise on another rank count"
        if not obstacle:
            self._predict(parts, [one for one in found if one.values], fresh, saved, rank)
        _fill(parts, {}, fresh)
        for one in found:
            one.part.unpredicted = one.part.unpredicted or obstacle
            checkpoints.append(self._files, self._recorder.rank, one.part)

    def _opened(self) -> tuple[dict[str, dict[str, Any]], dict[str, Exception]]:
        files, errors = {}, {}
        # Each rank may write files of its own.
        paths, most = contents.newest_first(self._source), MOST_FILES * self._saved_ranks
        for path in paths[:most]:
            file = checkpoints.as_seen(self._source, path)
            try:
                with rank_files.of_any_rank():
                    files[file] = _tensors_in(path)
            except Exception as error:
                errors[file] = error
        # FSDP1 cuts a sharded state dict otherwise than its weights. Elsewhere each rank finds its own file.
        has_own_file = self._on_as_many and self._facts.engine != "FSDP1"
        return files if has_own_file else rank_files.joined(files, are_all=len(paths) <= most), errors

    def _loaded(self, parts: Parts, file: str, content: Any, fresh: dict[str, torch.Tensor]) -> Iterator[_Found]:
        # A part that doesn't say where it belongs fits only the layout that it came from.
        own, fits = parts.shards(), stored.fits if self._on_as_many else stored.is_whole
        for state in contents.states_named(content, parts.names, set(parts.trained), lambda n, v: fits(v, own[n])):
            _fill(parts, state.values, fresh)
            part = parts.record(file=file, state=state.prefix, wrapped=state.wrapped)
            part.missing = [name for name in part.tensors if name not in state.values]
            part.rounded = any(value.itemsize < fresh[name].itemsize for name, value in state.values.items())
            yield _Found(part, state.values)

    def _predict(
        self, parts: Parts, found: list[_Found], fresh: dict[str, torch.Tensor], saved: list[Part], rank: int
    ) -> None:
        """Only from the checkpoints of which every rank has its parts, and in one order."""
        batch, predicted = None, [then for then in saved if then.outputs]
        with contextlib.suppress(Exception):  # the other run could not keep its inputs
            place = own_gpu() if torch.cuda.is_initialized() else "cpu"
            batch = torch.load(
                self._source.data("inputs", rank, parts.number),
                map_location=None if self._on_as_many else place,
                weights_only=False,
            )
        choices: dict[Any, _Found] = {}
        for one in sorted(found, key=lambda one: len(one.part.missing)) if batch and predicted else ():
            if not self._on_as_many:
                choices[one.part.file, one.part.state] = one
            elif alike := [then for then in predicted if one.part.agreeing(then) >= one.part.loaded]:
                choices.setdefault(min(alike, key=lambda then: _distance(one.part, then)).step, one)
        everyone = gather(list(choices))
        for key in [key for key in everyone[0] if all(key in keys for keys in everyone)][:MOST_STATES]:
            _fill(parts, choices[key].values, fresh)
            choices[key].part.outputs, choices[key].part.unpredicted = parts.predict(batch)


def _unread(built: Part, file: str, error: Exception) -> Part:
    message, cause = stored.describe(error)
    return Part(built.model, built.name, file=file, error=message, cause=cause)


def _unnamed(parts: Parts, built: Part, content: dict[str, Any]) -> Part:
    """A script may save its tensors under other names than they have on this rank."""
    part = Part(built.model, built.name)
    kinds = {(shard.piece, *shard.shape): shard for shard in parts.shards().values() if shard.local.numel()}
    for value in content.values():
        for own in (own for own in kinds.values() if stored.fits(value, own)):
            with contextlib.suppress(Exception):  # it may be no tensor of the model's
                part.unnamed.append(sketch_of(Shard(stored.cut(value, own).to(own.local), own.placement)))
    return part


def _tensors_in(path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for keys, value in contents.flattened(contents.load(path)):
        inner = value.state_dict().items() if isinstance(value, nn.Module) else [("", value)]
        found |= {".".join(filter(None, (*keys, key))): tensor for key, tensor in inner}
    return found


def _fill(parts: Parts, values: dict[str, Any], fresh: dict[str, torch.Tensor]) -> None:
    for name, own in parts.shards().items():
        own.local.copy_(stored.cut(values[name], own) if name in values else fresh[name])


def _distance(now: Part, then: Part) -> float:
    return sum(gap(now.tensors[name], then.tensors[name]) for name in now.loaded)
