"""Made-up traces of a healthy pair, and the means to spoil them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from instep.records.facts import Facts
from instep.records.setups import Setup
from instep.records.trace import BUCKETS, End, Header, Logged, Pass, RankTrace, Step, pack
from instep.render.steps.result import as_result
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.diagnosis import diagnose
from instep.stepcheck.layouts.assembly import assembled_pair
from instep.stepcheck.measure.replay import compare_replay
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.walk import measure
from instep.stepcheck.sides import Side, unpack, whole_model

TENSORS = ("body", "head")
STEPS, EPOCH, SAMPLES = 4, 2, 48  # an epoch has two steps, each of 12 samples a rank
CANDIDATE = Setup(script=Path("/train.py"), cwd=Path("/"), ranks=2)
REFERENCE = replace(CANDIDATE, ranks=1)


def vector(*key):
    """The same numbers for the same key."""
    return np.random.default_rng(list(repr(key).encode())).normal(size=BUCKETS)


def own_gradient(name, step, rank):
    return vector(name, step, rank)


def mean_gradient(name, step, shares=(0.5, 0.5)):
    return sum(share * own_gradient(name, step, rank) for rank, share in enumerate(shares))


def _trace(rank, world):
    trace = RankTrace(Header(rank, world, "torch", "cpu", "gloo", {}), facts=Facts(ddp=True, ddp_called=True))
    for epoch in range(STEPS // EPOCH):
        order = np.random.default_rng(epoch).permutation(SAMPLES)[rank::world]
        batches = order.reshape(EPOCH, -1).tolist()
        about = {"dataset_size": SAMPLES, "dataset_mark": 1, "shuffled": True, "training": True, "finished": True}
        trace.passes.append(
            Pass(epoch, "train", batch_size=len(batches[0]), first_step=epoch * EPOCH, fingerprints=batches, **about)
        )
        for number, batch in enumerate(batches, epoch * EPOCH):
            step = Step(number, 0.0, epoch, len(batch), 1, 2.0, [0.1], list(batch), [list(batch)], optimizer="SGD")
            step.gradient = {name: pack(mean_gradient(name, number)) for name in TENSORS}
            step.update = {name: pack(vector("update", name, number)) for name in TENSORS}
            step.buffer = {"centre": pack(vector("centre", number))}
            trace.steps.append(step)
    trace.steps[0].shapes = {name: [8, 8] for name in (*TENSORS, "centre")}
    trace.steps[0].start = {name: pack(vector("start", name)) for name in (*TENSORS, "centre")}
    trace.end = End("exit", 0.0)
    return trace


@dataclass
class Pair:
    """Two ranks and their reference. Change the traces in place, then look."""

    ranks: list[RankTrace]
    reference: RankTrace
    replay: RankTrace | None = None

    @classmethod
    def healthy(cls, *changes):
        pair = cls([_trace(0, 2), _trace(1, 2)], _trace(0, 1))
        for change in changes:
            change(pair)
        return pair

    @property
    def traces(self):
        return [*self.ranks, self.reference]

    def sides(self):
        def orders(kind, rank, number):
            one = self.ranks[rank].passes[number]
            return None if one.dataset_size is None else np.concatenate(one.fingerprints)

        return assembled_pair(Side(self.ranks, orders), Side([self.reference]))

    def table(self, earlier=None):
        sides = self.sides()
        table = measure(*sides, count_samples(*sides), earlier)
        return replace(table, replay=self.replay and compare_replay(sides[0], Side([self.replay])))

    def diagnosis(self, *, strict=False, allow=()):
        return diagnose(CANDIDATE, REFERENCE, apply_rules(self.table()), strict=strict, allow=allow)

    def result(self, **options):
        return as_result(self.diagnosis(**options))


# Each of these returns a change to a pair. `on` holds ranks, and 2 for the reference.
RANKS, ALONE, ALL = (0, 1), (2,), (0, 1, 2)


def together(*changes):
    return lambda pair: [change(pair) for change in changes]


def _edit(objects, on, values):
    """A value may be a function of the rank and of the object."""

    def change(pair):
        for rank in on:
            for one in objects(pair.traces[rank]):
                for name, value in values.items():
                    assert hasattr(one, name), name
                    setattr(one, name, value(rank, one) if callable(value) else value)

    return change


def steps(on=RANKS, at=range(STEPS), **values):
    return _edit(lambda trace: [step for step in trace.steps if step.step in at], on, values)


def epochs(on=RANKS, at=(0, 1), **values):
    return _edit(lambda trace: [one for one in trace.passes if one.number in at], on, values)


def facts(on=RANKS, **values):
    return _edit(lambda trace: [trace.facts], on, values)


def headers(on=ALL, **values):
    return _edit(lambda trace: [trace.header], on, values)


def traces(on=ALL, **values):
    return _edit(lambda trace: [trace], on, values)


def sketches(field, make, on=RANKS, at=range(STEPS), names=TENSORS):
    """`make` gets the name, the step, the rank and the sketch so far, which is zero where there is none."""

    def made(rank, step):
        old = getattr(step, field)
        before = {name: unpack(old[name]) if name in old else np.zeros(BUCKETS) for name in names}
        return old | {name: pack(make(name, step.step, rank, sketch)) for name, sketch in before.items()}

    return steps(on, at, **{field: made})


def times(field, factor, **where):
    return sketches(field, lambda name, step, rank, old: old * factor, **where)


def disturbed(field, size=0.1, **where):
    """Alike on all the ranks that it is applied to."""
    return sketches(field, lambda name, step, rank, old: old + size * vector("error", name), **where)


def weighted(*shares, **where):
    return sketches("gradient", lambda name, step, rank, old: mean_gradient(name, step, shares), **where)


def backward_passes(on=RANKS):
    """What a confirming run records: each rank's own gradient, and the reference's."""

    def parts(rank, step):
        own = [own_gradient(name, step.step, rank) if rank < 2 else unpack(step.gradient[name]) for name in TENSORS]
        return [pack(whole_model(TENSORS, np.array(own)))]

    return steps(on, parts=parts)


def replayed(own=lambda name, sketch: sketch, **values):
    """Adds the ranks' own gradients, and one process that takes a rank a step. `own` changes what that computes."""

    def change(pair):
        pair.replay = _trace(0, 2)
        for step in pair.replay.steps:
            for rank, trace in enumerate(pair.ranks):
                trace.steps[step.step].own = {name: pack(own_gradient(name, step.step, rank)) for name in TENSORS}
            step.own = step.gradient = {n: pack(own(n, own_gradient(n, step.step, step.step % 2))) for n in TENSORS}
            step.fetched = pair.ranks[step.step % 2].steps[step.step].fetched
            vars(step).update(values)

    return change


def logs(name, *values, **about):
    """A value for each rank and the reference, or None, after each rank has evaluated its half of ten samples.

    By default it is known to be the evaluation's, as Keras' figures are.
    """

    def change(pair):
        for rank, (trace, value) in enumerate(zip(pair.traces, values, strict=True)):
            if not any(one.loader == "validation" for one in trace.passes):
                marks = list(range(100, 110))[rank::2] if rank < 2 else list(range(100, 110))
                trace.passes.append(Pass(2, "validation", finished=True, first_step=STEPS, fingerprints=[marks]))
            if value is not None:
                trace.logged.append(Logged(name, value, STEPS, **{"source": "keras", "evaluated": True, **about}))

    return change
