"""The Keras corpus: switches of tests/keras/scripts/train.py, with the outcome that each set must get."""

from dataclasses import dataclass
from pathlib import Path

from corpus.cases import Case

SCRIPT = Path(__file__).parents[1] / "keras" / "scripts" / "train.py"


@dataclass(frozen=True)
class KerasCase(Case):
    says: str = ""  # a part of a message or hint

    def words(self, folder):
        return [SCRIPT, *self.command.split()]

    def mistakes(self, result):
        findings = (f"{finding['message']} {finding['hint']}" for finding in result["findings"])
        text = " ".join([*findings, *result["checks"][0]["details"]])
        return super().mistakes(result) + [f"doesn't say {self.says!r}"] * (self.says not in text)


def healthy(switches, *notes, **more):
    return KerasCase(switches, notes=notes, **more)


def faulty(switches, cause, stage, step=0, **more):
    return KerasCase(switches, "fail", ((cause, stage, step),), **more)


CASES = [
    # Keras 3 under MirroredStrategy
    healthy("dropout regularizer sample-weights noise", "same-order-every-epoch", "same-randomness", always=True),
    healthy("tf.data per-replica-batch class-weights adam schedule", ranks=3, says="36 = 3 x 12", always=True),
    healthy("named-devices scaled-rate tokens unseeded", "lr-scaled", ranks=4),
    healthy("tf.data batchnorm", "batchnorm-per-rank", always=True),
    healthy("synchronized mixed saves"),
    healthy("pydataset per-replica-batch", says="24 = 2 x 12", always=True),
    healthy("generator per-replica-batch", says="24 = 2 x 12", always=True),
    healthy("tf.data long short-last", "unequal-weighting", says="epochs shortened", always=True),
    healthy("loop dropout per-replica-batch", "gradient-scale", says="own precision", always=True),
    healthy("loop from-function mean-over-replicas eager"),
    faulty("clipnorm", "clipped-per-rank", "gradient", says="fault of Keras 3", always=True),
    faulty("tf.data batchnorm last-of-one", "not-finite", "buffer", 10, says="no sample", always=True),
    faulty("synchronized masked", "buffer-differs", "buffer", says="ignores synchronized", always=True),
    faulty("odd-batch", "keras-crash", "control", says="divide"),
    faulty("accumulate", "keras-crash", "control", says="gradient_accumulation_steps"),
    faulty("several-steps", "keras-crash", "control", says="steps_per_execution"),
    faulty("loop loss-unscaled", "gradient-scale", "gradient", says="compute_average_loss", always=True),
    faulty("loop penalty-unscaled", "loss-differs", "loss", says="scale_regularization_loss", always=True),
    faulty("loop clipped-by-hand", "clipped-per-rank", "gradient"),
    KerasCase("no-strategy", "inconclusive", notes=("nothing-learned",), says="strategy"),
    # Keras 3 under MultiWorkerMirroredStrategy
    faulty("workers", "keras-crash", "control", says="tf_keras", always=True),
    healthy("workers loop regularizer dropout"),
    faulty("workers loop loss-unscaled", "gradient-scale", "gradient"),
    faulty("workers loop unseeded", "shards-overlap", "data"),
    faulty("workers loop clipnorm", "clipped-per-rank", "gradient", says="fault of Keras 3"),
    # tf_keras under MirroredStrategy
    healthy("tf_keras clipnorm dropout regularizer class-weights", always=True),
    healthy("tf_keras legacy adam clipnorm schedule sample-weights tokens"),
    healthy("tf_keras batchnorm several-steps saves", "batchnorm-per-rank"),
    healthy("tf_keras synchronized masked"),
    healthy("tf_keras tf.data mixed xla"),
    healthy("tf_keras loop regularizer adam nested-function"),
    faulty("tf_keras odd-batch", "unequal-weighting", "gradient", says="fault of Keras", always=True),
    faulty("tf_keras loop loss-unscaled", "gradient-scale", "gradient"),
    faulty("tf_keras loop penalty-unscaled", "loss-differs", "loss"),
    faulty("tf_keras loop not-reduced", "gradients-not-synced", "gradient"),
    # tf_keras under MultiWorkerMirroredStrategy
    healthy("tf_keras workers clipnorm dropout regularizer sample-weights", always=True),
    healthy("tf_keras workers tf.data per-worker-batch class-weights long", ranks=3),
    healthy("tf_keras workers loop from-function unseeded"),
    healthy("tf_keras workers tf.data batchnorm", "batchnorm-per-rank"),
    faulty("tf_keras workers tf.data unseeded", "shards-overlap", "data", says="shuffle alike", always=True),
    faulty("tf_keras workers tf.data sharded-twice", "samples-missing", "data", says="sharded twice", always=True),
    faulty("tf_keras workers tf.data not-sharded", "not-sharded", "data"),
    faulty("tf_keras workers odd-batch", "unequal-weighting", "gradient"),
    faulty("tf_keras workers loop penalty-unscaled", "loss-differs", "loss"),
    faulty("tf_keras workers stops-alone", "ranks-diverge", "control", 10),
    # Keras 3 on torch under DataParallel
    healthy("torch clipnorm dropout regularizer adam", always=True),
    healthy("torch batchnorm", "batchnorm-per-rank"),
    healthy("torch accumulate schedule"),
    faulty("torch odd-count", "ranks-diverge", "control", 7),
    # A batch size for each replica, which the reference's script is not told
    healthy("tf.data per-replica-batch counted-steps static", says="logged accuracy, loss, val_accuracy"),
    healthy("tf_keras pydataset per-replica-batch mixed dropout", says="24 = 2 x 12"),
    healthy("loop regularizer dropout per-replica-batch", "gradient-scale", says="own precision"),
    healthy("loop option regularizer dropout", without=("gradient-scale",), says="by --size 24"),
    healthy("tf.data namesake-option", says="24 = 2 x 12."),
    healthy("loop per-replica-batch counted-steps evaluates", "gradient-scale", says="was not told"),
    healthy("loop per-replica-batch sized-beforehand", says="how the batch is split"),
    healthy("loop per-replica-batch regularizer batchnorm bfloat16", "gradient-scale", ranks=3),
    healthy("workers loop per-worker-batch regularizer", "gradient-scale"),
    faulty("loop per-replica-batch loss-unscaled", "gradient-scale", "gradient"),
    faulty("loop per-replica-batch divided-by-a-share", "gradient-scale", "gradient"),
    faulty("loop per-replica-batch divided-twice", "gradient-scale", "gradient"),
    faulty("loop per-replica-batch mean-over-replicas divided-twice", "gradient-scale", "gradient", always=True),
    faulty("loop per-replica-batch penalty-unscaled", "loss-differs", "loss"),
    faulty("loop per-replica-batch centred", "loss-differs", "loss"),
    faulty("centring-layer dropout", "loss-differs", "loss", module="inner/centre", steps=2, always=True),
    faulty("tf_keras centring-backward", "gradient-differs", "gradient", module="centre", steps=2),
    faulty("torch centring-layer", "gradient-differs", "gradient", module="inner/centre", steps=2),
    faulty("loop per-replica-batch clipnorm", "clipped-per-rank", "gradient"),
    faulty("tf_keras workers tf.data per-worker-batch sharded-twice", "samples-missing", "data"),
    # The script's own precision and dropout
    healthy("tf.data mixed dropout batchnorm", says="own precision"),
    healthy("loop per-replica-batch summed regularizer dropout bfloat16", says="own precision"),
    healthy("torch bfloat16 dropout noise", says="own precision"),
    healthy("loop mixup", says="how the batch is split"),
    faulty("loop mixup loss-unscaled", "gradient-scale", "gradient"),
    faulty("dropout-by-replicas", "gradient-differs", "gradient"),
    faulty("loop mixed sent-in-half", "gradient-differs", "gradient", says="own precision", always=True),
    # Figures that a loop of the script's own logs
    healthy("loop evaluates", says="logged hits, surprise"),
    faulty("loop evaluates one-replicas-figure", "metric-not-reduced", "metric", 9, always=True),
    faulty("loop evaluates one-replicas-figure per-replica-batch", "metric-not-reduced", "metric", 9),
    faulty("workers loop evaluates own-shard", "metric-not-reduced", "metric", 9),
    # A whole epoch in one graph
    healthy("tf_keras loop whole-epoch"),
]
