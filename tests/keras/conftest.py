import contextlib
import functools
import importlib.util

import pytest
from corpus.warm import warm_allocation


@pytest.fixture(scope="session")
def warm():
    """Gives an allocation whose ranks are forked from a process that has run these imports, which cost the most."""
    if not importlib.util.find_spec("tf_keras"):
        pytest.skip("needs instep[keras]")
    with contextlib.ExitStack() as servers:
        yield functools.cache(lambda imports: servers.enter_context(warm_allocation(imports=imports)))
