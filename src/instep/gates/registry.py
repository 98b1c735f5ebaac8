"""The gates that a suite can name besides parity, accuracy and speed, which decide how often a case is trained.

To add one, write a module with a `Gate`, and list it here.
"""

from instep.gates.outputs.conditions import ALL_RANKS
from instep.gates.outputs.files import FILES
from instep.gates.outputs.printed import OUTPUT

GATES = {gate.name: gate for gate in (FILES, OUTPUT, ALL_RANKS)}
