"""Hints in Keras' terms, and which faults are the framework's own."""

from instep.render.steps.phrases import Words
from instep.render.steps.tensors import REDUCE_STATE, WHOLE_BATCHES
from instep.stepcheck.binding import GrowsWithTheBatch
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.rules.buffers import BuffersDiffer
from instep.stepcheck.rules.missing_samples import EndsEarly
from instep.stepcheck.rules.not_finite import StatisticsOfNothing
from instep.stepcheck.sides import Side

_SCALE = (
    "tf.distribute adds the replicas' gradients up. Divide the summed loss by the global batch "
    "(tf.nn.compute_average_loss), and a penalty by the replicas (tf.nn.scale_regularization_loss), once each."
)
_HINTS = {
    "gradient-scale": _SCALE,
    "loss-differs": f"{_SCALE} Look too for a term that depends on which samples share a replica.",
    "gradients-not-synced": "Let the optimizer reduce the gradients, or sum them with all_reduce.",
    "unequal-weighting": WHOLE_BATCHES,
    "ranks-start-apart": "Build the model within strategy.scope(), and change its weights alike on every worker.",
    "not-sharded": "Leave tf.data's auto-sharding on, or take dataset.shard(workers, index) on each worker.",
    "samples-missing": "The input may be sharded twice: the strategy shards a data set by itself. Remove the call of "
    "shard(), or set the data set's auto_shard_policy to OFF.",
    "same-randomness": "Keras 3 on TensorFlow does that by itself; tf_keras draws a mask for each replica.",
    "metric-not-reduced": "Make the metric within strategy.scope(), or reduce the value with strategy.reduce.",
    "metric-differs": "Weight each replica's figure by its samples, and shard the evaluation's input once.",
    "batchnorm-per-rank": "That is often meant. BatchNormalization(synchronized=True) takes them over the global "
    "batch.",
}


def reworded(words: Words, found: Evidence, side: Side) -> Words:
    message, hint = words
    if side.facts.keras_on_torch and found.cause == "unequal-weighting":
        hint = "Keras deals whole batches to the ranks, and weights them equally: make them all one size."
    if not side.on_tensorflow or isinstance(found, EndsEarly) or found.weight == "undecided":
        return Words(message, hint)
    if isinstance(found, GrowsWithTheBatch):
        return Words(
            "The loss is divided by a batch size that the reference was not told, so its gradient is larger.",
            "That is healthy if it is the global batch, as in tf.nn.compute_average_loss. To check the updates too, "
            "give the reference that batch through its own arguments (--reference-args).",
        )
    keras_3 = side.traces[0].header.framework == "keras"
    hint = REDUCE_STATE if isinstance(found, BuffersDiffer) else _HINTS.get(found.cause, hint)
    if found.cause == "clipped-per-rank" and keras_3 and side.facts.clips:
        message += "\nThis is a fault of Keras 3 on TensorFlow: its optimizers clip before the all-reduce."
        hint = "Use tf_keras, which clips the reduced gradient, or Keras 3 on torch."
    elif found.cause == "unequal-weighting" and side.facts.fit:
        message += "\nThis is a fault of Keras: fit gives each replica the same weight, whatever its samples."
    elif found.cause == "same-randomness":
        message = "All replicas draw the same dropout mask."
    elif found.cause == "batchnorm-per-rank" and keras_3:
        message += "\nKeras 3 never merges the replicas' moving statistics either."
    elif isinstance(found, StatisticsOfNothing) and keras_3:
        message += "\nThis is a fault of Keras 3: BatchNormalization then averages over nothing."
    return Words(message, hint)
