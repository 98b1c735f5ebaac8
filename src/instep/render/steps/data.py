"""Words for evidence about the samples."""

from instep.render.steps.phrases import Words
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.rules.missing_samples import EndsEarly, SamplesMissing
from instep.stepcheck.rules.pipelines import ArraysInOneOrder, PipelinesOverlap
from instep.stepcheck.rules.randomness import SameOrder, SameRandomness
from instep.stepcheck.rules.sharding import NotSharded, Overlap, Padded, WorkersRepeat

_SHARD = "Give each rank its own part: DistributedSampler(dataset), or a slice such as [rank::world_size]."
_ONE_ORDER = "All ranks must cut their shards from one order: give the sampler the same seed and epoch on every rank."


def words(found: Evidence) -> Words | None:
    match found:
        case NotSharded():
            what = {
                "batches": f"the same samples, so {len(found.ranks)} ranks do the work of one",
                "all-indices": f"all {found.samples} samples in each epoch",
                "nearly-all-indices": "nearly all of the data set in each epoch",
                "delivered-samples": "the same samples in each epoch",
            }
            return Words(f"Every rank reads {what[found.seen_in]}.", _SHARD)
        case Overlap(seen_in="subsets"):
            return Words(
                f"The ranks hold different subsets of one data set, and {found.repeats} samples of an epoch come "
                "twice.",
                "Split the data alike on every rank: give random_split a generator with one seed.",
            )
        case Overlap():
            unread = f", and {found.unread} of the data set by none" * (found.unread is not None)
            return Words(f"In one epoch {found.repeats} samples are read again by another rank{unread}.", _ONE_ORDER)
        case WorkersRepeat():
            return Words(
                "Each batch of the stream comes several times in a row.",
                "Each of a loader's workers runs the whole stream: split it by torch.utils.data.get_worker_info().",
            )
        case PipelinesOverlap():
            return Words(
                f"Of {found.samples} samples in one epoch, {found.repeats} are read again, in place of others.",
                "Each worker keeps its part of every batch, so all must shuffle alike: pass one seed to shuffle(), or "
                "to keras.utils.set_random_seed, on every worker. An endless input that is sharded twice repeats too.",
            )
        case Padded():
            return Words(
                f"The sampler repeats {found.repeats} of {found.samples} samples, to even out the epoch's last batch.",
                "That is harmless in training; drop_last=True avoids it.",
            )
        case SamplesMissing():
            return Words(
                f"An epoch covers {found.samples} samples over all ranks, where the reference's has "
                f"{'at least ' * found.at_least}{found.expected}.",
                "The data may be sharded twice, as by a DistributedSampler under Accelerate. Shard it in one place.",
            )
        case EndsEarly(end=end):
            return Words(
                f"The training ends after {end.samples} samples, where the reference goes on to "
                f"{'at least ' * end.at_least}{end.reference_samples}.",
                "Look for a condition to stop, or an exception that is caught, that depends on the number of ranks.",
            )
        case SameOrder():
            return Words(
                "Shuffling was asked for, but this epoch has the same order as the one before.",
                "Call sampler.set_epoch(epoch) before each epoch.",
            )
        case ArraysInOneOrder():
            return Words(
                "fit was asked to shuffle, but this epoch has the same order as the one before.\n"
                "Keras 3 on TensorFlow does that with arrays, with or without a strategy.",
                "Pass a tf.data.Dataset with shuffle() in place of the arrays.",
            )
        case SameRandomness():
            return Words(
                "All ranks draw the same random numbers, for dropout, augmentation or noise.",
                "Once the model is built, seed each rank differently: torch.manual_seed(seed + rank).",
            )
    return None
