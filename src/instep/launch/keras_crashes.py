"""Crashes that are Keras 3's own under tf.distribute. They are reported with the ways round them, never repaired."""

import re

from instep.records.results import Finding
from instep.records.setups import Training

_LEGACY = "use tf_keras (pip install tf_keras, and set TF_USE_LEGACY_KERAS=1 or import it as keras)"
# The strategies under which it happens, what the traceback says, what is wrong, and the ways round it.
_KNOWN = [
    (
        ("MultiWorkerMirroredStrategy",),
        r"Attempt to convert a value \(PerReplica|Invalid reduction dimension 0 for input with 0",
        "Keras 3's fit and evaluate crash under MultiWorkerMirroredStrategy with several workers.\n"
        "See https://github.com/keras-team/keras/issues/20585",
        f"Either {_LEGACY}, write the loop with GradientTape and strategy.run, use MirroredStrategy on one machine, "
        "or run Keras 3 on torch under keras.distribution.DataParallel.",
    ),
    (
        ("MirroredStrategy",),
        r"(?s)Inputs to operation AddN.*must have the same size and shape",
        "Keras 3's fit and evaluate crash under MirroredStrategy when the first batch doesn't divide by the replicas.",
        f"Choose a batch size that divides by the replicas, or {_LEGACY}.",
    ),
    (
        ("MirroredStrategy", "MultiWorkerMirroredStrategy"),
        r"`merge_call` called while defining a new graph",
        "Keras 3's fit crashes under tf.distribute with gradient_accumulation_steps.",
        "Leave that option out, and take a larger batch or accumulate in a loop of your own.",
    ),
    (
        ("MirroredStrategy",),
        r"(?s)You must feed a value for placeholder tensor 'while/.*multi_step_on_iterator",
        "Keras 3's fit crashes under MirroredStrategy with steps_per_execution above 1.",
        f"Leave that option out, or {_LEGACY}.",
    ),
]


def recognise(training: Training) -> Finding | None:
    if training.status != "crashed" or not training.traces:
        return None
    first = training.traces[0]
    if first.header.world < 2 or not re.search(r"[/\\]keras[/\\]src[/\\]", training.log):
        return None
    for strategies, symptom, message, hint in _KNOWN:
        if first.header.backend in strategies and re.search(symptom, training.log):
            ranks = [trace.header.rank for trace in training.traces]
            step = len(first.steps)
            return Finding(cause="keras-crash", stage="control", step=step, ranks=ranks, message=message, hint=hint)
    return None
