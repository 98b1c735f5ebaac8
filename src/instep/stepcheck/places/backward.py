"""The operation at which the backward passes part."""

from collections.abc import Collection
from dataclasses import dataclass

from instep.stepcheck.places.forward import ForwardSearch
from instep.stepcheck.places.paired import Paired, Port
from instep.stepcheck.places.place import Place, Reason, place_of
from instep.stepcheck.places.trail import Beginning, beginnings


@dataclass
class BackwardSearch:
    paired: Paired
    forward: ForwardSearch

    def from_the_weights(self, differing: Collection[str]) -> Place | None:
        paired = self.paired
        weights = (number for number, value in enumerate(paired.lead.values) if value.weight in differing)
        uses = [port for weight in weights for port in paired.consumers[weight]]
        found = beginnings(uses, self._gap_at, self._before, paired.limit)
        first = max(found, key=lambda one: max([one.port.operation, *self._suspects(one)]), default=None)
        place = self._name(first) if first else self._hook_on(differing, uses)
        # A weight's gradient is also wrong if its input is, though that may hardly move the loss.
        return place or self.forward.towards(port for use in uses for port in paired.inputs(use.operation))

    def _hook_on(self, weights: Collection[str], uses: list[Port]) -> Place | None:
        """Their gradients were right as the model passed them back."""
        hooks, gaps = self.paired.lead.hooks, list(map(self._gap_at, uses))
        lines = {hooks.get(weight) for weight in weights}
        if len(lines) != 1 or not (line := lines.pop()) or any(gap is None or gap > self.paired.limit for gap in gaps):
            return None
        owners = {weight.rpartition(".")[0] or None for weight in weights}
        return Place(owners.pop() if len(owners) == 1 else None, (line,), "backward", "hook")

    def _gap_at(self, port: Port) -> float | None:
        found = self.paired.gradient(port)
        return found.gap if found else None

    def _before(self, port: Port) -> list[Port]:
        if port.is_input:
            return self.paired.outputs(port.operation)
        return list(self.paired.consumers[self.paired.value_at(port)])

    def _suspects(self, beginning: Beginning) -> list[int]:
        """Operations that pass a gradient back and that only the candidate has."""
        passing = (port.operation for port in beginning.unknown if port.is_input and self._passes_back(port))
        return sorted({number for number in passing if not self.paired.has_partners(number)})

    def _passes_back(self, port: Port) -> bool:
        return port.place in self.paired.lead.operations[port.operation].gradients

    def _name(self, first: Beginning) -> Place | None:
        paired, number = self.paired, first.port.operation
        if suspects := self._suspects(first):
            return self._one_line(suspects, "extra")
        if first.port.is_input:
            if self.forward.differs(ports := [*paired.inputs(number), *paired.outputs(number)]):
                return self.forward.towards(ports)  # a forward fault may hardly move the loss
            return self._one_line([number], "unknown") if first.same or not paired.takes_turns else None
        users = [port.operation for port in self._before(first.port) if not self._passes_back(port)]
        if hooks := [user for user in users if paired.lead.operations[user].name == "register_hook"]:
            return self._one_line(hooks, "hook")
        return self._one_line([user for user in users if not paired.has_partners(user)], "extra")

    def _one_line(self, numbers: list[int], reason: Reason) -> Place | None:
        operations = [self.paired.lead.operations[number] for number in numbers]
        if len({one.site.module for one in operations}) != 1 or any(one.hides_modules for one in operations):
            return None
        if len({one.site for one in operations}) > 1:
            return Place(operations[0].site.module, (), "backward")
        return place_of(operations[-1], "backward", reason)
