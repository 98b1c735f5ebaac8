"""Records each operation of a step, with the tensors and the gradients that pass through it."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.events import Backward, BackwardEnded, Call, StepEnded
from instep.probe.torch.fingerprints import tensors_in
from instep.probe.torch.rows import can_sketch, sketch_rows
from instep.probe.torch.sketches import glance
from instep.records.computation import Computation, Line, Operation, Rows, Site, Value, added
from instep.records.folders import write_whole

_KEEP_STATISTICS = {"batch_norm", "instance_norm"}  # of one dimension, which a training's result doesn't depend on
_MOST_CHARACTERS = 512 * 2**20  # of sketches
_MOST_NODES = 64  # that one operation adds to autograd's graph


class _Seen(NamedTuple):
    value: int
    version: int
    glance: torch.Tensor | None


class ComputationObserver:
    def __init__(self, session: Session, models: Models, records: range) -> None:
        self._session, self._models = session, models
        self._last, self._ended = records[-1], 0
        self._record = Computation()
        self._seen: Any = WeakIdKeyDictionary()
        self._writers: dict[int, int] = {}  # by a storage's address, the last operation that changed it in place
        self._hooked: set[Any] = set()
        self._hooks: list[tuple[torch.Tensor, Line]] = []  # the script's own, on weights that may have no name yet
        self._characters = 0
        self._in_backward = False
        on = session.events.on
        on(Call, self._call)
        on(Backward, self._backward)
        on(BackwardEnded, lambda _: setattr(self, "_in_backward", False))
        on(StepEnded, self._step_ended)

    def _call(self, call: Call) -> None:
        if self._characters > _MOST_CHARACTERS:
            return
        given = list(tensors_in(call.arguments))
        if call.name == "register_hook" and isinstance(given[0], nn.Parameter):
            self._hooks += [(given[0], call.site.line)] if call.site.line and not call.site.library_line else []
            return
        if call.name in _KEEP_STATISTICS:
            given = [tensor for tensor in given if tensor.requires_grad or tensor.dim() != 1]
        numbers = [float(item) for item in call.arguments if type(item) in (int, float)]
        operation = Operation(call.name, call.site, call.code, list(map(self._value_of, given)), numbers)
        edges, first = list(map(_edge, given)), len(self._record.operations)
        call.see_result = functools.partial(self._called, call, operation, given, edges, first)

    def _called(
        self, call: Call, operation: Operation, given: list[torch.Tensor], edges: list[Any], first: int, result: Any
    ) -> None:
        record, number = self._record, len(self._record.operations)
        changed = [tensor for tensor in given if call.writes or self._seen[tensor].version != _version(tensor)]
        made = [*changed, *(tensor for tensor in tensors_in(result) if not any(tensor is one for one in given))]
        if not made and call.name != "register_hook":
            return
        # A custom function's result was made by the calls within it.
        inner = [self._seen[tensor].value for tensor in made if number > first and tensor in self._seen]
        operation.inputs += [value for value in inner if value not in operation.inputs]
        operation.hides_modules = any(one.site.module != call.site.module for one in record.operations[first:])
        self._writers |= {tensor.untyped_storage().data_ptr(): number for tensor in changed if can_sketch(tensor)}
        operation.outputs = [self._add(tensor, number, is_blank="empty" in call.name) for tensor in made]
        record.operations.append(operation)
        for tensor, value in zip(made, operation.outputs, strict=True):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_hook(functools.partial(self._arrives, record.values[value], tensor.output_nr))
        for node in self._new_nodes(made, edges):
            routes = [(way, edges.index(edge)) for way, edge in enumerate(node.next_functions) if edge in edges]
            if routes:
                node.register_hook(functools.partial(self._leaves, operation, routes))

    def _value_of(self, tensor: torch.Tensor) -> int:
        """It may have changed since it was made, through another view of its memory."""
        seen = self._seen.get(tensor)
        if seen is None:
            return self._add(tensor, None)
        if seen.glance is None or (seen.version == _version(tensor) and torch.equal(seen.glance, _glance(tensor))):
            self._seen[tensor] = seen._replace(version=_version(tensor))
            return int(seen.value)
        writer = self._writers.get(tensor.untyped_storage().data_ptr())
        return self._add(tensor, self._record.values[seen.value].made_by if writer is None else writer)

    def _add(self, tensor: torch.Tensor, made_by: int | None, *, is_blank: bool = False) -> int:
        value = Value(None, made_by)
        if isinstance(tensor, nn.Parameter):
            value.weight = self._models.name_of(tensor) or self._models.name_in_place(tensor) or ""
        elif can_sketch(tensor):
            value.rows = self._sketch(torch.zeros_like(tensor) if is_blank else tensor, may_be_masked=True)
        values = self._record.values
        self._seen[tensor] = _Seen(len(values), _version(tensor), _glance(tensor) if value.rows else None)
        values.append(value)
        return len(values) - 1

    def _sketch(self, tensor: torch.Tensor, *, may_be_masked: bool = False) -> Rows:
        rows: Rows = sketch_rows(tensor, may_be_masked=may_be_masked)
        self._characters += sum(map(len, rows.by_axis))
        return rows

    def _new_nodes(self, made: list[torch.Tensor], edges: list[Any]) -> Iterator[Any]:
        self._hooked.update(edge[0] for edge in edges if edge)
        nodes = [tensor.grad_fn for tensor in made]
        for node in nodes:
            if node is not None and node not in self._hooked and len(nodes) < _MOST_NODES:
                self._hooked.add(node)
                nodes += [inner for inner, _ in node.next_functions]
                yield node

    def _arrives(self, value: Value, place: int, _: Any, arriving: Any) -> None:
        if self._in_backward and can_sketch(arriving[place]):
            value.gradient = added(value.gradient, self._sketch(arriving[place]))

    def _leaves(self, operation: Operation, routes: list[tuple[int, int]], leaving: Any, _: Any) -> None:
        for way, place in routes if self._in_backward else ():
            if can_sketch(leaving[way]):
                operation.gradients[place] = added(operation.gradients.get(place), self._sketch(leaving[way]))

    def _backward(self, event: Backward) -> None:
        self._in_backward = self._ended == self._last
        if self._in_backward:
            losses = [self._seen[loss].value for loss in tensors_in(event.loss) if loss in self._seen]
            self._record.backward_passes.append(len(self._record.operations))
            self._record.operations.append(Operation("backward", Site(), 0, losses, []))

    def _step_ended(self, _: StepEnded) -> None:
        if self._ended == self._last and self._characters <= _MOST_CHARACTERS:
            self._record.hooks = {self._models.name_of(weight) or "": line for weight, line in self._hooks}
            path = self._session.files.message("computation", self._session.recorder.rank)
            write_whole(path, json.dumps(self._record.to_json()))
        self._ended += 1


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _glance(tensor: torch.Tensor) -> torch.Tensor:
    return glance(tensor).float().nan_to_num()


def _edge(tensor: torch.Tensor) -> Any:
    """Where autograd sends the tensor's gradient, as a node lists that."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return None
    return tuple(torch.autograd.graph.get_gradient_edge(tensor)[:2])
