"""Sees the random numbers that the script draws, and the line that draws them."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import torch

from instep.probe import frames
from instep.probe.hooks import substitute, when_imported, wrap
from instep.probe.session import Session
from instep.probe.torch import generators
from instep.probe.torch.adapter.fetching import Fetching
from instep.probe.torch.compilers import is_real
from instep.probe.torch.events import Batch, BatchTrained, Draw, Forward, UnseenDraw

_FUNCTIONS = ["rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal", "bernoulli"]
_FUNCTIONS += ["multinomial", "randperm", "poisson", "_standard_gamma", "_sample_dirichlet"]
_METHODS = ["normal_", "uniform_", "random_", "bernoulli_", "exponential_", "bernoulli", "multinomial"]
_NUMPY = ["rand", "randn", "randint", "random", "choice", "normal", "uniform", "standard_normal", "beta"]
_NUMPY += ["integers", "permutation"]
_NOT_THE_SCRIPTS = tuple(
    os.path.join("torch", *part) for part in (("nn", "init.py"), ("utils", "data"), ("_inductor",))
)


class Draws:
    def __init__(self, session: Session, fetching: Fetching) -> None:
        self._session, self._fetching = session, fetching
        self.training = False  # a model has been called with gradients
        self.batch_size = 0  # of the latest batch from a loader
        self.rows = 0  # of its latest batch
        self.marks: dict[str, int] | None = None  # the generators' states, when all draws of this batch were seen
        self._watch(torch, "torch", _FUNCTIONS)
        self._watch(torch.Tensor, "Tensor", _METHODS)
        when_imported("numpy.random", self._watch_numpy)
        session.events.on(Batch, self._batch)
        session.events.on(Forward, self._forward)
        session.events.on(BatchTrained, self._batch_trained)

    def _batch(self, event: Batch) -> None:
        self.marks, self.batch_size = generators.marks(), event.batch.samples

    def _forward(self, event: Forward) -> None:
        if event.with_gradients:
            self.training, self.rows = True, len(event.samples.marks) or self.rows
            self.marks = self.marks or generators.marks()

    def _batch_trained(self, _: BatchTrained) -> None:
        if self._session.is_fingerprinting():
            self._look_for_unseen_draws()
            self.marks = None

    def _look_for_unseen_draws(self) -> None:
        if self.marks and self.training:
            now = generators.marks()
            for name, mark in self.marks.items():
                if now[name] != mark:
                    self._session.events.send(UnseenDraw(name))

    def _watch(self, owner: Any, prefix: str, names: list[str]) -> None:
        for name in names:  # a draw through a function that isn't here still shows in the generator's state
            substitute(owner, name, functools.partial(self._watched, f"{prefix}.{name}"), optional=True)

    def _watch_numpy(self, module: Any) -> None:
        class Generator(module.Generator):  # type: ignore[misc]
            """NumPy's own class can't be patched."""

        def default_rng(original: Any, *args: Any, **kwargs: Any) -> Any:
            made = original(*args, **kwargs)
            own = frames.is_users(sys._getframe(2).f_code.co_filename)
            return Generator(made.bit_generator) if own else made

        for owner in (module, Generator):
            self._watch(owner, "numpy.random", _NUMPY)
        wrap(module, "default_rng", default_rng)

    def _watched(self, name: str, original: Any) -> Any:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._fetching.active or not (site := self._site(name)):
                return original(*args, **kwargs)
            self._look_for_unseen_draws()
            before, value = self.marks, original(*args, **kwargs)
            self.marks = self.marks and generators.marks()
            if isinstance(value, torch.Tensor) and not is_real(value):
                return value
            return self._session.events.send(Draw(name, site, before, value, _bounds(name, args, value))).value

        return draw

    def _site(self, name: str) -> str | None:
        """The line that draws. What is drawn without gradients, as in an evaluation, is a series of its own."""
        caller = sys._getframe(2)
        if any(part in caller.f_code.co_filename for part in _NOT_THE_SCRIPTS):
            return None
        may_be_noise = self.batch_size or frames.is_users(caller.f_code.co_filename)
        if not self.training and (name.endswith("_") or not may_be_noise):
            return None  # a model's initial weights
        inside = f"{os.sep}torch{os.sep}"
        frame = next((outer for outer in frames.outwards(caller) if inside not in outer.f_code.co_filename), caller)
        quiet = not torch.is_grad_enabled() and inside not in caller.f_code.co_filename
        line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        return f"{name} at {line}{' without gradients' * quiet}"


def _bounds(name: str, args: Any, value: Any) -> tuple[int, ...]:
    """What whole numbers are drawn from. Those that pick a sample of the batch mean another one in a larger batch."""
    numbers = [number for number in args if type(number) is int]
    if name.endswith(("randperm", "permutation")):
        return (len(value),)
    if name.startswith("numpy") and len(numbers) > 1 and getattr(value, "shape", ()) == (numbers[-1],):
        del numbers[-1]  # the size
    return tuple(numbers) if name.endswith(("randint", "integers", "choice")) else ()
