"""The operation at which the forward passes part."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from instep.stepcheck.places.likeness import Kind
from instep.stepcheck.places.paired import Paired, Port
from instep.stepcheck.places.place import Place, Reason, place_of
from instep.stepcheck.places.trail import Beginning, beginnings


@dataclass
class ForwardSearch:
    paired: Paired
    same_code: bool  # so that a call which only the candidate makes is no mere refactoring
    is_split: bool = False  # the ranks compute one model together

    @cached_property
    def losses(self) -> list[Port]:
        return [port for number in self.paired.lead.backward_passes for port in self.paired.inputs(number)]

    def share_of_the_loss(self) -> Place | None:
        """Where the ranks' losses come to add up to the other side's, if they do."""
        summed = next((one for loss in self.losses if self._kind(loss) == "sum" for one in self._before(loss)), None)
        return self._place(self._origin(summed), "unknown") if summed else None

    def differs(self, ports: Iterable[Port]) -> bool:
        return any(found and found.gap > self.paired.limit for found in map(self.paired.value, ports))

    def towards(self, ends: Iterable[Port], *, in_order: bool = False) -> Place | None:
        def gap_at(port: Port) -> float | None:
            if (found := self.paired.value(port)) is None:
                return None
            return math.inf if in_order and self._is_out_of_order(port) else found.gap

        found = beginnings(ends, gap_at, self._before, self.paired.limit)
        # What is made from no tensor, such as labels that count the batch, may well differ.
        found = [one for one in found if one.same or one.port.is_input] or found
        if not found:
            return None
        first = min(found, key=lambda one: min(port.operation for port in (one.port, *self._suspects(one))))
        if not in_order and (shuffled := self._shuffled(first)):
            return self.towards(shuffled, in_order=True)
        return self._name(first, found)

    def _before(self, port: Port) -> list[Port]:
        if not port.is_input:
            return self.paired.inputs(port.operation)
        return list(filter(None, [self.paired.source(self.paired.value_at(port))]))

    def _suspects(self, beginning: Beginning) -> list[Port]:
        """Operations that only the candidate has, or that wrote through a view."""
        outputs = (port for port in beginning.unknown if not port.is_input)
        return sorted(port for port in outputs if port.place < 0 or not self.paired.has_partners(port.operation))

    def _shuffled(self, beginning: Beginning) -> list[Port]:
        """Rows that have changed places do no harm until they meet others that have not."""
        rows = [port for port in beginning.same if self._kind(port) == "rows"]
        shuffled = list(filter(self._is_out_of_order, rows))
        return shuffled if len(shuffled) < len(rows) else []

    def _is_out_of_order(self, port: Port) -> bool:
        found = self.paired.value(port)
        return bool(found and found.kind == "rows" and self._turns and not found.turns & self._turns)

    @cached_property
    def _turns(self) -> frozenset[int]:
        """Those of the samples, as the step begins."""
        ports = (port for number in range(len(self.paired.lead.operations)) for port in self.paired.inputs(number))
        return next((found.turns for found in map(self.paired.value, ports) if found and found.turns), frozenset())

    def _name(self, first: Beginning, all_found: list[Beginning]) -> Place | None:
        if suspects := self._suspects(first):
            reason: Reason = "unknown" if suspects[0].place < 0 else "extra"
            return self._unless_refactored(self._place(suspects[0].operation, reason), all_found)
        if first.port.is_input:
            place = self._before_the_call(first)
            return place and self._unless_refactored(place, all_found)
        if not first.same and first.unknown:  # none of its inputs could be compared
            return None
        return self._in_the_call(first.port.operation)

    def _in_the_call(self, number: int) -> Place:
        paired = self.paired
        numbers = paired.other_numbers(number)
        if self.is_split and (part := self._lone_part(number, ("sum",))):  # that nothing has added up
            origin, operations = self._origin(part), paired.lead.operations
            takes_a_weight = not all(map(self._before, paired.inputs(number)))  # such as a bias, on every rank
            is_own = takes_a_weight and operations[origin].site.module == operations[number].site.module
            return self._place(number if is_own else origin, "part")
        if numbers or paired.is_split_alike:
            return replace(self._place(number, "numbers" if numbers else "unknown"), numbers=numbers)
        # A statistic of the rank's batch is right as a part of the whole batch's, and wrong as it is used here.
        if statistic := self._lone_part(number):
            origin, operations = self._origin(statistic), paired.lead.operations
            number = origin if operations[origin].site.module == operations[number].site.module else number
        if self.is_split:
            return self._place(number, "part")
        return self._place(number, "mixes-samples" if self.same_code else "unknown")

    def _before_the_call(self, beginning: Beginning) -> Place | None:
        """The call gets another input, though the tensor was right when it was made."""
        paired, port = self.paired, beginning.port
        user = paired.lead.operations[port.operation]
        if not (source := paired.source(paired.value_at(port))):
            found = paired.value(port)
            is_a_setting = found and found.kind != "rows" and not paired.is_split_alike
            return self._place(port.operation, "unknown") if is_a_setting else None
        if not (missing := paired.maker_on_their_side(port)):
            return self._place(port.operation, "unknown") if self.same_code else None
        module, neighbours = missing.site.module, (user, paired.lead.operations[source.operation])
        if module is not None and all(module not in one.site for one in paired.lead.operations):
            return None
        line = next((one.site.line for one in neighbours if one.site.line_module == module), None)
        return Place(module, tuple(filter(None, [line])), "forward", "missing", missing.name)

    def _unless_refactored(self, place: Place, all_found: list[Beginning]) -> Place:
        """In another script, any of a module's new lines may be the wrong one."""
        new = [self.paired.lead.operations[port.operation] for one in all_found for port in self._suspects(one)]
        lines = {(one.site.line, one.site.library_line) for one in new if one.site.module == place.module}
        return place if self.same_code or len(lines) < 2 else Place(place.module, (), "forward")

    def _kind(self, port: Port) -> Kind | None:
        found = self.paired.value(port)
        return found.kind if found and found.gap <= self.paired.limit else None

    def _lone_part(self, number: int, kinds: tuple[Kind, ...] = ("sum", "mean")) -> Port | None:
        """The source of the call's one input that each rank has computed from its own batch."""
        for kind in kinds:
            inputs = {self.paired.value_at(port) for port in self.paired.inputs(number) if self._kind(port) == kind}
            if inputs:
                return self.paired.source(inputs.pop()) if len(inputs) == 1 else None
        return None

    def _origin(self, part: Port) -> int:
        kinds: tuple[Kind, ...] = ("sum",) if self._kind(part) == "sum" else ("sum", "mean")
        while self._kind(part) and not self.paired.other_numbers(part.operation):
            if not (earlier := self._lone_part(part.operation, kinds)):
                break
            part = earlier
        return part.operation

    def _place(self, number: int, reason: Reason) -> Place:
        return place_of(self.paired.lead.operations[number], "forward", reason)
