"""What the step check's findings mean under Keras: which are the framework's own, and the ways round them."""

from itertools import pairwise

import numpy as np

from instep.records.results import Finding
from instep.records.trace import Pass
from instep.stepcheck import gradients, rounding
from instep.stepcheck.comparison import UNEXPLAINED
from instep.stepcheck.sides import Side

_LEAST_REPEATS = 8
_MOVE_THE_LOGS = ("samples-missing", "shards-overlap", "not-sharded", "unequal-weighting", "loss-differs")
_WHOLE_BATCHES = "Use a global batch that divides by the replicas, and drop a short last one (drop_remainder=True)."
_SCALE = (
    "tf.distribute adds the replicas' gradients up. Divide the summed loss by the global batch "
    "(tf.nn.compute_average_loss), and a penalty by the replicas (tf.nn.scale_regularization_loss), once each."
)
_HINTS = {
    "gradient-scale": _SCALE,
    "loss-differs": f"{_SCALE} Look too for a term that depends on which samples share a replica.",
    "gradients-not-synced": "Let the optimizer reduce the gradients, or sum them with all_reduce.",
    "unequal-weighting": _WHOLE_BATCHES,
    "ranks-start-apart": "Build the model within strategy.scope(), and change its weights alike on every worker.",
    "not-sharded": "Leave tf.data's auto-sharding on, or take dataset.shard(workers, index) on each worker.",
    "samples-missing": "The input may be sharded twice: the strategy shards a data set by itself. Remove the call of "
    "shard(), or set the data set's auto_shard_policy to OFF.",
    "metric-not-reduced": "Make the metric within strategy.scope(), or reduce the value with strategy.reduce.",
    "metric-differs": "Weight each replica's figure by its samples, and shard the evaluation's input once.",
    "buffer-differs": "Running state that is computed from a batch must be reduced across the replicas.",
    "data-differs": "Give the reference arguments with which it has the same global batch (--reference-args), or make "
    "the batch size from strategy.num_replicas_in_sync.",
}


def explain(findings: list[Finding], candidate: Side, reference: Side) -> list[Finding]:
    """The findings, with Keras' own rules for the data, and hints in its terms."""
    if not candidate.traces or candidate.traces[0].header.framework == "torch":
        return findings
    if candidate.facts.keras_on_torch:
        for finding in findings:
            if finding.cause == "unequal-weighting":
                finding.hint = (
                    "Keras deals whole batches to the ranks, and weights them equally: make them all one size."
                )
        return findings
    found = [finding for finding in findings if finding.cause != "shards-overlap"]
    if not any(finding.cause == "not-sharded" for finding in found):
        found += _overlap(candidate, reference)
    if any(finding.cause in _MOVE_THE_LOGS for finding in found):
        found = [one for one in found if (one.cause, one.severity) != ("metric-not-reduced", "note")]
    if any(finding.cause == "gradients-not-synced" for finding in found):  # each then holds its share of the sum
        found = [one for one in found if not gradients.is_one_ranks_share(one)]
    found += _same_order(candidate)
    for finding in found:
        finding.hint = _HINTS.get(finding.cause, finding.hint)
        _name_the_frameworks(finding, candidate)
    return _unsynchronized(found, candidate)


def _name_the_frameworks(finding: Finding, side: Side) -> None:
    keras_3 = side.traces[0].header.framework == "keras"
    if finding.cause == "clipped-per-rank" and keras_3 and side.facts.clips:
        finding.message += "\nThis is a fault of Keras 3 on TensorFlow: its optimizers clip before the all-reduce."
        finding.hint = "Use tf_keras, which clips the reduced gradient, or Keras 3 on torch."
    elif finding.cause == "unequal-weighting" and side.facts.fit:
        finding.message += "\nThis is a fault of Keras: fit gives each replica the same weight, whatever its samples."
    elif finding.cause == "not-finite":
        _blame_an_empty_replica(finding, side, keras_3)
    elif finding.cause == "same-randomness":
        finding.message = "All replicas draw the same dropout mask."
        finding.hint = "Keras 3 on TensorFlow does that by itself; tf_keras draws a mask for each replica."
    elif finding.cause == "batchnorm-per-rank":
        finding.message += "\nKeras 3 never merges the replicas' moving statistics either." * keras_3
        finding.hint = "That is often meant. BatchNormalization(synchronized=True) takes them over the global batch."


def _blame_an_empty_replica(finding: Finding, side: Side, keras_3: bool) -> None:
    record = _record_of(finding, side)
    empty = [place for place, step in enumerate(side.records[record]) if not step.samples]
    if not 0 < len(empty) < side.world:
        return
    names, rank = list(side.facts.batchnorm_buffers), side.ranks[empty[0]]
    broken = np.flatnonzero(~np.isfinite(side.sketches(record, "buffer", names)[empty[0]]).all(axis=1))
    finding.hint = _WHOLE_BATCHES
    if not len(broken):
        finding.message += f"\nRank {rank} got no sample in this step."
        return
    # The statistics are the cause, even where their NaN has reached the gradients too.
    finding.stage, finding.tensor, finding.ranks = "buffer", names[broken[0]], [side.ranks[place] for place in empty]
    finding.message = f"{finding.tensor} holds NaN on rank {rank}, which got no sample in this step."
    finding.message += "\nThis is a fault of Keras 3: BatchNormalization then averages over nothing." * keras_3


def _record_of(finding: Finding, side: Side) -> int:
    return next((place for place, steps in enumerate(side.records) if steps[0].step == finding.step), 0)


def _unsynchronized(findings: list[Finding], side: Side) -> list[Finding]:
    """Statistics that ignore `synchronized` also move the loss and the gradients: the cause beats those symptoms."""
    finding = next((one for one in findings if one.cause == "buffer-differs"), None)
    names = list(side.facts.synchronized_buffers)
    if finding is None or not names:
        return findings
    record = _record_of(finding, side)
    apart = np.flatnonzero(rounding.ranks_apart(side.sketches(record, "buffer", names)).any(axis=0))
    if not len(apart):
        return findings
    finding.message = (
        f"BatchNormalization ignores synchronized=True: each replica keeps its own {names[apart[0]]}.\n"
        "The loss and the gradients differ with it."
    )
    if side.facts.masked_batchnorm:
        finding.message += " This is a fault of Keras 3, whose layer doesn't synchronize under a mask."
        finding.hint = "Keep the mask from that layer (no Masking or mask_zero before it), or use tf_keras."
    return [one for one in findings if one.cause not in UNEXPLAINED]


def _epochs(side: Side) -> list[tuple[Pass, ...]]:
    return list(zip(*([one for one in trace.passes if one.training] for trace in side.traces), strict=False))


def _in_order(passes: tuple[Pass, ...]) -> list[int]:
    """An epoch's samples, step by step."""
    steps = zip(*(one.fingerprints for one in passes), strict=False)
    return [mark for batches in steps for batch in batches for mark in batch]


def _overlap(candidate: Side, reference: Side) -> list[Finding]:
    """Data may hold twins, and an epoch may run past its end: only repeats that the reference lacks count."""
    if candidate.world == 1 or candidate.traces[0].header.backend == "MirroredStrategy":
        return []  # one pipeline deals each batch out, so a repeat is the input's own
    for ours, theirs in zip(_epochs(candidate), _epochs(reference), strict=False):
        sides = _in_order(ours), _in_order(theirs)
        count = min(map(len, sides))
        repeats, expected = (count - len(set(marks[:count])) for marks in sides)
        if repeats > 2 * expected + _LEAST_REPEATS:
            message = f"Of {count} samples in one epoch, {repeats} are read again, in place of others."
            hint = (
                "Each worker keeps its part of every batch, so all must shuffle alike: pass one seed to shuffle(), or "
                "to keras.utils.set_random_seed, on every worker. An endless input that is sharded twice repeats too."
            )
            step, ranks = ours[0].first_step, candidate.ranks
            return [Finding(cause="shards-overlap", stage="data", step=step, ranks=ranks, message=message, hint=hint)]
    return []


def _same_order(side: Side) -> list[Finding]:
    """A note: it happens without a strategy too."""
    epochs = [passes[0] for passes in _epochs(side)]
    for before, after in pairwise(epochs):
        order, earlier = ([mark for batch in one.fingerprints for mark in batch] for one in (after, before))
        if after.shuffled and before.shuffled and len(set(order)) >= 10 and order == earlier[: len(order)]:
            return [
                Finding(
                    cause="same-order-every-epoch",
                    stage="data",
                    severity="note",
                    step=after.first_step,
                    ranks=side.ranks,
                    message="fit was asked to shuffle, but this epoch has the same order as the one before.\n"
                    "Keras 3 on TensorFlow does that with arrays, with or without a strategy.",
                    hint="Pass a tf.data.Dataset with shuffle() in place of the arrays.",
                )
            ]
    return []
