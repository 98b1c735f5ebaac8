"""The script's models, and what their tensors are named."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from instep.library.values import is_instance
from instep.probe import frames
from instep.probe.hooks import wrap
from instep.probe.session import Session
from instep.records.facts import including

WRAPPED_AS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
UNNAMED = "unnamed"  # a layer without weights, or one that torch.compile is tracing


class Models:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._named: dict[int, tuple[torch.Tensor, str, str]] = {}  # by id: the tensor, its name, its model's prefix
        self._buffers: dict[tuple[int, str], tuple[nn.Module, str]] = {}  # by owner and attribute: scripts rebind them
        self._places: list[tuple[Any, str, str]] = []  # each named weight's table and key there, and its name
        self._adopted: set[int] = set()
        self._roots: dict[int, str] = {}  # each model's prefix
        self._paths: dict[int, str] = {}  # of the modules, by id
        self._own_names: set[str] = set()  # before placements replace any
        self.stage_of: dict[int, int] = {}  # in one of torch's pipelines, by the module's id

        def track(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            if not torch.compiler.is_compiling():
                self._modules[id(module)] = module
            original(module, *args, **kwargs)

        wrap(nn.Module, "__init__", track)
        wrap(nn.Module, "__setstate__", track)

    def adopt(self, module: nn.Module) -> None:
        """Names the tensors of the whole model that the module is part of."""
        if id(module) not in self._adopted:
            self._adopted.add(id(module))
            self._name(_root(module, self._parents()))

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._named[id(tensor)][1] if id(tensor) in self._named else None

    def path_of(self, module: object) -> str | None:
        """A model's own is its class's name."""
        return self._paths.get(id(module)) if self._modules.get(id(module)) is module else None

    def name_in_place(self, tensor: torch.Tensor) -> str | None:
        """The name of the weight that this tensor is, or stands in for just now."""
        return next((name for table, key, name in self._places if key in table and table[key] is tensor), None)

    def describe(self, module: nn.Module) -> tuple[str, dict[str, torch.Tensor]]:
        """What the script calls a model, and its weights by name. It isn't adopted for that."""
        walked = list(walk(module, "", set()))
        held = {path + key: t for path, inner in walked for key, t in inner._parameters.items() if t is not None}
        label = _label(walked, set())
        return label[:-1], {self.name_of(tensor) or label + name: tensor for name, tensor in held.items()}

    def all_weights(self) -> list[torch.Tensor]:
        """Of every module that is alive."""
        tables = (vars(module).get("_parameters", {}) for module in list(self._modules.values()))
        return [tensor for table in tables for tensor in table.values() if tensor is not None]

    def layer_of(self, weight: Any) -> str:
        return self.name_of(weight) or UNNAMED

    def owners(self, tensors: Iterable[torch.Tensor]) -> list[nn.Module]:
        """The models that these tensors are parameters of."""
        wanted = {id(tensor) for tensor in tensors}
        if not wanted:
            return []
        parents = self._parents()
        direct = (
            m for m in list(self._modules.values()) if wanted & set(map(id, vars(m).get("_parameters", {}).values()))
        )
        return list({id(root): root for root in (_root(module, parents) for module in direct)}.values())

    def name_all(self, tensors: Iterable[torch.Tensor]) -> None:
        """Names the models that own these tensors, where no call has led to them."""
        for root in self.owners(tensor for tensor in tensors if id(tensor) not in self._named):
            self._name(root)

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: tensor for tensor, name, _ in self._named.values()}

    def buffers(self) -> dict[str, torch.Tensor]:
        # A scripted module's table of buffers has no `get`.
        held = ((name, owner._buffers, attribute) for (_, attribute), (owner, name) in self._buffers.items())
        found = {name: table[attribute] for name, table, attribute in held if attribute in table}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def batchnorm_buffers(self) -> list[str]:
        return [name for owner, name in self._buffers.values() if isinstance(owner, nn.modules.batchnorm._NormBase)]

    def instancenorm_buffers(self) -> list[str]:
        return [name for owner, name in self._buffers.values() if keeps_instance_statistics(owner)]

    def _parents(self) -> dict[int, nn.Module]:
        return {id(child): module for module in list(self._modules.values()) for child in _children(module).values()}

    def _name(self, root: nn.Module) -> None:
        walked = list(walk(root, "", set()))
        own: dict[int, tuple[torch.Tensor, str]] = {}
        aliases = []
        for path, module in walked:
            for name, tensor in module._parameters.items():
                if tensor is not None and own.setdefault(id(tensor), (tensor, path + name))[1] != path + name:
                    aliases.append((path + name, own[id(tensor)][1]))
        prefix = next((self._named[key][2] for key in own if key in self._named), None)
        if prefix is None:
            taken = self._own_names if self._session.placements else set(self.parameters())
            clash = id(root) not in self._roots and any(name in taken for _, name in own.values())
            prefix = _label(walked, taken) if clash else self._roots.get(id(root), "")
        self._roots[id(root)] = prefix
        self._own_names |= {prefix + name for _, name in own.values()}
        core = type([module for path, module in walked if not path][-1]).__name__
        self._paths |= {id(module): (prefix + path)[:-1] or core for path, module in walked}
        as_candidate = self._candidates_names(
            [(prefix + name, _shape(tensor)) for tensor, name in own.values()], self._session.reference.weights
        )
        for key, (tensor, name) in own.items():
            if placed := self._session.placements.get(prefix + name):
                as_candidate[prefix + name] = placed.name
            self._named.setdefault(key, (tensor, as_candidate.get(prefix + name, prefix + name), prefix))
        self._record_structure([module for _, module in walked], prefix, aliases)
        tables = (module._parameters for _, module in walked)
        self._places += [
            (table, key, name) for table in tables for key, t in table.items() if (name := self.name_of(t))
        ]
        held = [(m, key, prefix + path + key) for path, m in walked for key, t in m._buffers.items() if t is not None]
        as_candidate = self._candidates_names(
            [(name, _shape(m._buffers[key])) for m, key, name in held], self._session.reference.buffers
        )
        for module, key, name in held:
            self._buffers.setdefault((id(module), key), (module, as_candidate.get(name, name)))

    def _record_structure(self, modules: list[nn.Module], prefix: str, aliases: list[tuple[str, str]]) -> None:
        """What it takes to pair the weights of a split model with the reference's."""
        facts, root = self._session.facts, modules[0]
        facts.placed = bool(self._session.placements)
        facts.aliases = including(facts.aliases, *((prefix + alias, prefix + name) for alias, name in aliases))
        place = self.stage_of.get(id(root), list(self._roots).index(id(root)))
        if prefix not in dict(facts.chunks):
            facts.chunks += ((prefix, place),)
        usual, strays = dict(facts.chunks)[prefix], dict[str, int]()
        for module in modules:
            if (own := self.stage_of.get(id(module), place)) != usual:
                strays |= {name: own for tensor in module._parameters.values() if (name := self.name_of(tensor))}
        facts.strays = tuple((strays | dict(facts.strays)).items())

    def _candidates_names(self, own: list[tuple[str, list[int]]], theirs: dict[str, list[int]]) -> dict[str, str]:
        """A refactored reference takes the candidate's names, as they seed the pins: the next unused of each shape."""
        if all(name in theirs for name, _ in own):
            return {}
        used = {*self.parameters(), *self.buffers()}
        free = [(name, shape) for name, shape in theirs.items() if name not in used][: len(own)]
        if [shape for _, shape in free] != [shape for _, shape in own]:
            return {}
        return {name: other for (name, _), (other, _) in zip(own, free, strict=True)}


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in WRAPPED_AS)


def is_engine(module: nn.Module) -> bool:
    return is_instance(module, "deepspeed.runtime.engine", "DeepSpeedEngine")


def keeps_instance_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.instancenorm._InstanceNorm) and module.track_running_stats


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in vars(module).get("_modules", {}).items() if child is not None}


def _root(module: nn.Module, parents: dict[int, nn.Module]) -> nn.Module:
    seen = {id(module)}
    while id(module) in parents and id(parents[id(module)]) not in seen:
        module = parents[id(module)]
        seen.add(id(module))
    return module


def walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        is_wrapper = is_wrapper or is_engine(module)
        for name, child in _children(module).items():
            yield from walk(child, path if is_wrapper or name in WRAPPED_AS else f"{path}{name}.", seen)


def _shape(tensor: torch.Tensor) -> list[int]:
    """A lazy module's tensors have none before its first call."""
    return [] if nn.parameter.is_lazy(tensor) else list(tensor.shape)


def _label(walked: list[tuple[str, nn.Module]], taken: set[str]) -> str:
    """A prefix for a second model whose names clash with the first's: the script's variable for it, or its class."""
    cores = [module for path, module in walked if not path]
    variables = (item for frame in frames.users_frames(sys._getframe()) for item in frame.f_locals.items())
    known = [name for name, value in variables if name != "self" and any(value is core for core in cores)]
    label = min(known, key=len, default=type(cores[-1]).__name__)
    while any(name.startswith(f"{label}.") for name in taken):
        label += "_"
    return f"{label}."
