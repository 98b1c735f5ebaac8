"""Imports the named modules in turn, and then declares itself a rank, so that the probe writes its facts."""

import importlib
import sys

from instep.probe.session import current_session

for name in sys.argv[1:]:
    importlib.import_module(name)
current_session().open(rank=0, world=1, framework="keras", device="cpu", backend="")
