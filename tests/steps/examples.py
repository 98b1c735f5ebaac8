"""For each kind of evidence: traces that show it, their nearest neighbour that doesn't, and how it is worded."""

import math
from dataclasses import dataclass

from steps.made_up import (
    ALL,
    ALONE,
    RANKS,
    backward_passes,
    disturbed,
    epochs,
    facts,
    headers,
    logs,
    mean_gradient,
    own_gradient,
    replayed,
    sketches,
    steps,
    times,
    together,
    traces,
    vector,
    weighted,
)

from instep.records.facts import Applied
from instep.records.trace import PLATEAU, SCHEDULE_STEPS, End, Schedule, Used
from instep.stepcheck.rules import (
    buffers,
    clipping,
    dropout,
    engines,
    metrics,
    missing_samples,
    not_finite,
    nothing_compared,
    other_samples,
    pipelines,
    randomness,
    replay,
    scale,
    schedule,
    sharding,
    start,
    teams,
    unexplained,
    unsynced,
    updates,
    weighting,
)


@dataclass
class Example:
    kind: type
    shows: object
    neighbour: object  # it differs as little as it can, and has no fault
    step: int | None
    message: str


def reads(order, on=RANKS, at=(0, 1)):
    """`order` gives a rank's indices in an epoch."""

    def batches(rank, one):
        indices = list(order(rank, one.number))
        return [indices[: len(indices) // 2], indices[len(indices) // 2 :]]

    return epochs(on, at, fingerprints=batches)


def clipped(before, after):
    return together(
        sketches("before_clipping", lambda name, step, rank, old: mean_gradient(name, step), on=ALL),
        times("gradient", 0.5, on=ALONE),
        times("gradient", before, on=[0]),
        times("gradient", after, on=[1]),
    )


def cosine(length, on):
    rates = [0.05 + 0.05 * math.cos(math.pi * step / length) for step in SCHEDULE_STEPS]
    return traces(on, schedules=[Schedule(rates)])


def calls_average(*glances):
    """Each rank's glances at its weight, first and now, or None where it is unchanged."""
    return traces(RANKS, used=lambda rank, _: [Used("ema", 3, {"ema.weight": glances[rank]} if glances[rank] else {})])


def weights(name, on=ALL):
    """A further tensor that is never trained."""
    shapes = steps(on, [0], shapes=lambda rank, step: step.shapes | {name: [4]})
    return together(shapes, disturbed("start", 1, on=on, at=[0], names=[name]))


KERAS = together(headers(framework="keras", backend="MultiWorkerMirroredStrategy"), epochs(ALL, dataset_size=None))
STREAM = epochs(ALL, dataset_size=None, dataset_mark=None)
UNSYNCED = sketches("gradient", lambda name, step, rank, old: own_gradient(name, step, rank))
NOISY = disturbed("gradient", names=["head"])
ROUNDED = disturbed("gradient", 1e-6, names=["head"])
APART = disturbed("start", on=[1], at=[0], names=["head"])
OTHER_START = disturbed("start", at=[0], names=["head"])
UNEQUAL = together(weighted(0.25, 0.75, on=ALONE), backward_passes(ALL))
OTHER_DATA = steps(ALONE, fetched=[98, 99], inputs=[], samples=2)
OTHER_BUFFER = disturbed("buffer", at=[1], names=["centre"])
DECAYS = steps(at=[1, 2, 3], lr=[0.05])
HALF_AN_EPOCH = epochs(whole_samples=12)
BATCHNORM = facts(ALL, batchnorm=True, batchnorm_buffers=("centre",))
NO_SAMPLE = together(KERAS, BATCHNORM, steps([1], [3], samples=0))
SYNCHRONIZED = together(KERAS, facts(synchronized_buffers=("centre",)))
SAME_BATCHES = steps(ALL, fetched=lambda rank, step: [step.step, 50 + step.step])
RUNNING_LOSS = logs("loss", 2.0, 2.2, 2.1, evaluated=False)
OTHERWISE = lambda name, sketch: sketch + 0.1 * vector("error", name) * (name == "head")  # noqa: E731
A_MEAN = together(steps(means={"train.py:9 4": [12, 1.0]}), facts(ALONE, enlarged=2))
HALVED = lambda name, sketch: sketch / 2  # noqa: E731
ENDS_AFTER_A_STEP = traces(
    RANKS, steps=lambda rank, trace: trace.steps[:1], passes=lambda rank, trace: trace.passes[:1]
)
ON_A_MESH = ("mesh", 0, 1)
BY_HAND = together(backward_passes(ALONE), sketches("gradient", lambda name, step, rank, old: old / (2 + step), on=ALL))
FIRST_HEAD = "First: head, gap 1e-1; rounding explains up to"
FIRST_AT_THE_START = "First: head, gap 9e-2; rounding explains up to"

EXAMPLES = [
    Example(
        not_finite.NotFinite,
        steps([1], [2], loss=math.nan),
        together(*(times(field, math.inf, on=ALL, names=["centre"], at=[0]) for field in ("start", "buffer"))),
        2,
        "The loss is nan on rank 1.",
    ),
    Example(
        not_finite.StatisticsOfNothing,
        together(NO_SAMPLE, times("buffer", math.nan, on=[1], at=[3], names=["centre"])),
        NO_SAMPLE,
        3,
        "centre holds NaN on rank 1, which got no sample in this step.\n"
        "This is a fault of Keras 3: BatchNormalization then averages over nothing.",
    ),
    Example(
        not_finite.ReferenceNotFinite,
        times("gradient", math.nan, on=ALONE, at=[1], names=["head"]),
        times("gradient", 1e20, on=ALL, at=[1], names=["head"]),
        1,
        "In the reference: The gradient of head holds NaN or infinity on rank 0.",
    ),
    Example(
        start.StartApart,
        APART,
        disturbed("start", 1e-7, on=[1], at=[0]),
        0,
        f"The ranks begin with different values in 1 of 3 tensors.\n{FIRST_AT_THE_START} 1e-5.",
    ),
    Example(
        start.IdleApart,
        together(weights("average"), times("start", 2, on=[1], at=[0], names=["average"])),
        weights("average"),
        0,
        "The ranks begin with different weights, which are never trained, in 1 of 4 tensors.\n"
        "First: average, gap 1e0; rounding explains up to 1e-5.",
    ),
    Example(
        start.ModelsDiffer,
        steps(ALONE, [0], shapes=lambda rank, step: step.shapes | {"head": [8, 4]}),
        weights("average", on=RANKS),
        0,
        "The models differ at head: the candidate has shape [8, 8], the reference shape [8, 4].",
    ),
    Example(
        start.StartDiffers,
        OTHER_START,
        disturbed("start", 1e-6, at=[0]),
        0,
        f"The ranks begin with other values than the reference in 1 of 3 tensors.\n{FIRST_AT_THE_START} 1e-4.",
    ),
    Example(
        teams.BatchesDiffer,
        facts(links=(ON_A_MESH, ("sums", 0, 1))),
        facts(links=(ON_A_MESH, ("sums", 0, 1), ("gathers", 0, 1))),  # they pool their samples first
        0,
        "Ranks 0 and 1 compute one model together, and don't get the same samples.\n"
        "Rank 0 is part 0; rank 1 is part 1.",
    ),
    Example(
        engines.DividedTwice,
        facts(ALL, engine="DeepSpeed", divides_twice=4),
        facts(ALL, engine="DeepSpeed"),
        0,
        "The script divides the loss by 4, the accumulation count, and DeepSpeed does so again.",
    ),
    Example(
        engines.MayBeDividedTwice,
        facts(ALL, engine="DeepSpeed", divides_twice=2, divides_a_sum=True),
        facts(ALL, engine="DeepSpeed"),
        0,
        "The script divides the loss by 2, the accumulation count, and DeepSpeed does so again. "
        "What it divides is a sum, so that may be meant.",
    ),
    Example(
        engines.ClippedInVain,
        facts(ALL, engine="DeepSpeed", clips=True, clips_in_vain=True),
        facts(ALL, engine="DeepSpeed", clips=True),
        0,
        "The script clips the gradients, but DeepSpeed steps with longer ones: it keeps its own.",
    ),
    Example(
        clipping.ClippedByAnotherNorm,
        together(BY_HAND, times("gradient", 0.9)),
        BY_HAND,
        0,
        "The reference clips its gradient, and the ranks shorten the same one by another factor.",
    ),
    Example(
        unsynced.NotSynced,
        UNSYNCED,
        disturbed("gradient", 1e-7, on=[1]),
        0,
        "The ranks step with different gradients in 2 of 2 tensors.\n"
        "First: body, gap 1e0; rounding explains up to 1e-5. Each rank holds only its own.",
    ),
    Example(
        unsynced.ClippedApart,
        clipped(0.4, 0.6),
        clipped(0.5, 0.5),
        0,
        "Each rank clips the same gradient by another factor.",
    ),
    Example(
        unsynced.ScaledApart,
        together(times("gradient", 0.5, on=[0]), times("gradient", 1.5, on=[1])),
        times("gradient", 1.0000001, on=[1]),
        0,
        "The ranks step with multiples of one gradient: 1, 3 times rank 0's.",
    ),
    Example(
        dropout.DropoutDiffers,
        together(steps(ALL, dropout=[0.1]), steps([0], [2, 3], dropout=[])),
        together(steps(dropout=[0.1]), facts(ALL, controls=(Applied.NO_DROPOUT,))),  # the reference calls the function
        2,
        "Rank 0 trains with dropout off, the reference with [0.1].",
    ),
    Example(
        other_samples.OtherSamples,
        together(OTHER_DATA, NOISY),
        OTHER_DATA,
        0,
        "The reference could not be given the candidate's samples: it had 2 samples where the ranks had 24.",
    ),
    Example(
        clipping.ClippedOtherwise,
        clipped(0.7, 0.7),
        clipped(0.501, 0.501),  # a norm's rounding
        0,
        "The gradients match until they are clipped: the ranks clip by another norm.",
    ),
    Example(
        clipping.ClippedByHand,
        together(backward_passes(ALL), weighted(0.2, 0.4)),
        together(backward_passes(ALL), weighted(0.2, 0.4, on=ALL)),
        0,
        "Each rank's gradient is shortened by a factor of its own.",
    ),
    Example(
        scale.Scaled,
        times("gradient", 2, at=[1, 2, 3]),
        times("gradient", 1.00001),
        1,
        "Every gradient is 2.000 times the reference's: the rank count.",
    ),
    Example(
        weighting.UnequalWeighting,
        UNEQUAL,
        together(weighted(0.25, 0.75, on=ALL), backward_passes(ALL)),
        0,
        "The gradient is a mean of means over unequal numbers of samples or tokens.\n"
        "The reference weights the ranks' batches 0.250, 0.750; the candidate weights them equally.",
    ),
    Example(
        weighting.ShortLastBatch,
        together(weighted(0.75, 0.25, on=ALONE, at=[1]), backward_passes(ALL), steps([1], [1], samples=4)),
        together(backward_passes(ALL), steps([1], [1], samples=4)),
        1,
        "The short last batch is a mean of means over unequal counts.\n"
        "The reference weights the ranks' batches 0.750, 0.250; the candidate weights them equally.",
    ),
    Example(
        unexplained.LossDiffers,
        together(NOISY, steps(loss=2.5)),
        steps(loss=2.5),  # a constant in the loss changes no gradient
        0,
        "From the same weights and samples the loss is 2.5, and the reference's 2.\n"
        f"The gradient differs in 1 of 2 tensors. {FIRST_HEAD} 1e-4.",
    ),
    Example(
        unexplained.GradientDiffers,
        NOISY,
        ROUNDED,
        0,
        f"The gradient differs from the reference's in 1 of 2 tensors.\n{FIRST_HEAD} 1e-4. "
        "Its norm is 0.967 times the reference's, and no factor or weighting explains it.",
    ),
    Example(
        unexplained.OtherDraws,
        together(NOISY, facts(unmatched_draws=("train.py:7",))),
        together(ROUNDED, facts(unmatched_draws=("train.py:7",))),
        0,
        "The gradients differ, but the sides could not be given the same random numbers in train.py:7.",
    ),
    Example(
        unexplained.JoinedByRows,
        together(NOISY, epochs(whole_batches=True), facts(ALONE, enlarged=2.0)),
        together(ROUNDED, epochs(whole_batches=True), facts(ALONE, enlarged=2.0)),
        0,
        "The gradients differ, but the data set makes its own batches, which may not join row by row.",
    ),
    Example(
        unexplained.TooCoarse,
        together(NOISY, facts(low_precision="bfloat16")),
        together(ROUNDED, facts(low_precision="bfloat16")),
        0,
        "The gradients differ, but the script only runs in half precision, whose rounding can explain that.",
    ),
    Example(
        replay.ComputedOtherwise,
        replayed(OTHERWISE),
        replayed(OTHERWISE, likeness="loose"),  # the script made other data, so it may have made other numbers too
        0,
        "From the same weights, data and draws, rank 0's gradient is not one process's in 1 of 2 tensors.\n"
        "First: head, gap 1e-1; rounding explains up to 1e-4.",
    ),
    Example(
        replay.NoMean,
        together(replayed(), disturbed("gradient", 0.01, on=ALL, names=["head"])),
        together(replayed(), disturbed("gradient", 0.01, on=ALL, names=["head"]), facts(half_reduction=True)),
        0,
        "The ranks step with something other than the mean of their own gradients in 1 of 2 tensors.\n"
        "First: head, gap 1e-2; rounding explains up to 1e-4.",
    ),
    Example(
        replay.ScaledOnTheWay,
        together(replayed(HALVED, likeness="scaled", answered=1), steps(collectives=1), A_MEAN),
        together(replayed(HALVED, likeness="scaled"), steps(collectives=1), A_MEAN),  # it may have had half the tokens
        0,
        "Every gradient is 2.000 times what one process gets from the same data: the rank count.",
    ),
    Example(
        replay.NoMean,
        together(replayed(), disturbed("gradient", 0.01, on=ALL, at=[0, 2], names=["head"])),
        together(replayed(), disturbed("gradient", 0.01, on=ALL, at=[0], names=["head"])),  # clipped by hand, once
        0,
        "The ranks step with something other than the mean of their own gradients in 1 of 2 tensors.\n"
        "First: head, gap 1e-2; rounding explains up to 1e-4.",
    ),
    Example(
        replay.ScaledOnTheWay,
        together(replayed(HALVED, likeness="loose"), A_MEAN),
        together(replayed(HALVED, likeness="loose"), facts(ALONE, enlarged=2)),  # a sum needs that factor
        0,
        "Every gradient is 2.000 times what one process gets from the same data: the rank count.",
    ),
    Example(
        replay.MeanOfMeans,
        together(
            replayed(),
            steps(means=lambda rank, step: {"train.py:9 4": [5 + rank, 1.0]}),
            OTHER_DATA,
            disturbed("gradient", on=ALONE),
        ),
        together(replayed(), steps(means=lambda rank, step: {"train.py:9 4": [5 + rank, 1.0]})),
        0,
        "The gradient is a mean of means over unequal numbers of samples or tokens.\n"
        "At train.py:9 the ranks divide by 5, 6, and then count equally.",
    ),
    Example(
        schedule.ScheduleApart,
        steps([0], [1, 2, 3], lr=[0.05]),
        steps(ALL, [1, 2, 3], lr=[0.05]),
        1,
        "The learning rate is 0.1 on rank 1, and 0.05 on rank 0.",
    ),
    Example(
        schedule.DecidesLocally,
        logs("ReduceLROnPlateau", 0.5, 0.7, 0.6, source=PLATEAU),
        logs("ReduceLROnPlateau", 0.6, 0.6, 0.6, source=PLATEAU),
        4,
        "ReduceLROnPlateau decides on 0.5 on rank 0 and on 0.7 on rank 1, so their learning rates will part.",
    ),
    Example(
        schedule.ScheduleDiffers,
        DECAYS,
        together(steps(lr=[0.05]), times("update", 0.5)),
        1,
        "The learning rate is 0.05, and the reference's 0.1.",
    ),
    Example(
        schedule.ScheduleDiffers,
        together(cosine(2000, RANKS), cosine(1000, ALONE)),
        together(cosine(1010, RANKS), cosine(1000, ALONE)),
        90,
        "The learning rate is 0.0995012, and the reference's 0.0980147.",
    ),
    Example(
        schedule.RateDiffers,
        together(steps(lr=[0.4]), times("update", 4)),
        together(steps(lr=[0.1 * 2**0.5]), times("update", 2**0.5)),
        0,
        "The learning rate is 4 times the reference's throughout.",
    ),
    Example(
        schedule.RateScaled,
        together(steps(lr=[0.2]), times("update", 2)),
        steps(lr=[0.1000001]),
        0,
        "The learning rate is 2 times the reference's throughout, as under a scaling rule.",
    ),
    Example(
        updates.NotHeld,
        steps(unheld=["head"]),
        steps(ALL, unheld=["probe"]),  # the reference doesn't train it either
        0,
        "1 tensors get a gradient, but no optimizer holds them.\nFirst: head.",
    ),
    Example(
        updates.Unchanged,
        times("update", 0, names=["head"]),
        times("update", 0, on=ALL, names=["head"]),
        0,
        "The optimizer changes nothing in 1 of 2 tensors.\nFirst: head, gap 1e0; rounding explains up to 1e-3.",
    ),
    Example(
        updates.UpdateDiffers,
        together(times("update", 1.5, at=[2]), steps(ALL, settings=lambda rank, _: {"momentum": [0.9 * (rank < 2)]})),
        together(times("update", 1.5), steps(lr=[0.2])),  # not every optimizer's update is proportional to its rate
        2,
        "From the same gradient the update differs in 2 of 2 tensors.\n"
        "First: body, gap 5e-1; rounding explains up to 1e-3.",
    ),
    Example(
        updates.MovedOtherwise,
        disturbed("moved", on=[0, 2], at=[2], names=["head"]),
        disturbed("moved", on=ALL, at=[2], names=["head"]),
        1,
        "After the optimizer's step, the script changes head otherwise than the reference does.",
    ),
    Example(
        updates.UpdatesApart,
        together(times("update", 1.5, on=[1]), facts(low_precision="bfloat16")),
        together(times("update", 1.5), facts(low_precision="bfloat16")),
        0,
        "From the same gradient the ranks make different updates in 2 of 2 tensors.\n"
        "First: body, gap 5e-1; rounding explains up to 2e-3.",
    ),
    Example(
        updates.ChangedApart,
        calls_average([1, 2], None),
        calls_average([1, 2], [1, 2]),
        2,
        "Several ranks compute with ema, but rank 1 never updates it.\nFirst: ema.weight.",
    ),
    Example(
        updates.ChangedApart,
        calls_average([1, 2], [1, 3]),
        calls_average([1, 2], [5, 3]),  # copied before DDP's broadcast
        2,
        "No optimizer holds ema, and each rank changes it in its own way.\nFirst: ema.weight.",
    ),
    Example(
        buffers.BuffersDiffer,
        OTHER_BUFFER,
        together(OTHER_BUFFER, BATCHNORM),
        1,
        "The buffers differ from the reference's in 1 of 1 tensors.\n"
        "First: centre, gap 1e-1; rounding explains up to 1e-4.",
    ),
    Example(
        buffers.NotSynchronized,
        together(SYNCHRONIZED, disturbed("buffer", on=[1], names=["centre"]), NOISY),
        SYNCHRONIZED,
        0,
        "BatchNormalization ignores synchronized=True: each replica keeps its own centre.\n"
        "The loss and the gradients differ with it.",
    ),
    Example(
        buffers.StatisticsPerRank,
        BATCHNORM,
        facts(synchronized_batchnorm=True, batchnorm_buffers=("centre",)),
        0,
        "BatchNorm takes its statistics over each rank's own samples, so results depend on the rank count.",
    ),
    Example(
        sharding.NotSharded,
        SAME_BATCHES,
        steps(ALL, fetched=[], inputs=[[1, 2]], loss=lambda rank, _: (1.0, 3.0, 2.0)[rank]),  # one graph, split loss
        0,
        "Every rank reads the same samples, so 2 ranks do the work of one.",
    ),
    Example(
        sharding.NotSharded,
        together(SAME_BATCHES, steps(collectives=1)),  # as with noise, and a count over all ranks
        together(SAME_BATCHES, steps(collectives=1), facts(samples_choices=True)),  # completions of one prompt
        0,
        "Every rank reads the same samples, so 2 ranks do the work of one.",
    ),
    Example(
        sharding.NotSharded,
        reads(lambda rank, epoch: [(index + rank + 2 * epoch) % 48 for index in range(48)]),
        reads(lambda rank, epoch: [(index * index + rank + epoch) % 48 for index in range(48)]),  # with replacement
        0,
        "Every rank reads all 48 samples in each epoch.",
    ),
    Example(
        sharding.Overlap,
        reads(lambda rank, epoch: range(10 * rank + epoch, 10 * rank + epoch + 24)),
        reads(lambda rank, epoch: range(24 * rank + epoch, 24 * rank + epoch + 24)),
        0,
        "In one epoch 14 samples are read again by another rank, and 14 of the data set by none.",
    ),
    Example(
        sharding.Overlap,
        together(STREAM, reads(lambda rank, epoch: range(10 * rank, 10 * rank + 24))),
        together(STREAM, reads(lambda rank, epoch: range(21 * rank, 21 * rank + 24))),  # a few twins in the data
        0,
        "In one epoch 14 samples are read again by another rank.",
    ),
    Example(
        sharding.WorkersRepeat,
        together(STREAM, epochs(fingerprints=[[1, 2], [1, 2], [3, 4], [3, 4]], whole_samples=24)),
        together(STREAM, epochs(fingerprints=[[1, 2]] * 4, whole_samples=24)),  # one batch, over and over
        0,
        "Each batch of the stream comes several times in a row.",
    ),
    Example(
        sharding.Padded,
        reads(lambda rank, epoch: [*range(47), 0][rank::2], at=[0]),
        reads(lambda rank, epoch: range(46)[rank::2], at=[0]),
        1,
        "The sampler repeats 1 of 47 samples, to even out the epoch's last batch.",
    ),
    Example(
        randomness.SameOrder,
        reads(lambda rank, epoch: range(48)[rank::2]),
        together(reads(lambda rank, epoch: range(48)[rank::2]), epochs(shuffled=False)),
        2,
        "Shuffling was asked for, but this epoch has the same order as the one before.",
    ),
    Example(
        randomness.SameRandomness,
        steps(noise=[7]),
        steps(noise=lambda rank, _: [7 + rank]),
        0,
        "All ranks draw the same random numbers, for dropout, augmentation or noise.",
    ),
    Example(
        missing_samples.SamplesMissing,
        HALF_AN_EPOCH,
        epochs(whole_samples=13),  # drop_last
        0,
        "An epoch covers 24 samples over all ranks, where the reference's has 48.",
    ),
    Example(
        missing_samples.EndsEarly,
        ENDS_AFTER_A_STEP,
        together(ENDS_AFTER_A_STEP, traces(RANKS, end=End("budget", 0.0))),
        1,
        "The training ends after 24 samples, where the reference goes on to 96.",
    ),
    Example(
        pipelines.PipelinesOverlap,
        together(KERAS, reads(lambda rank, epoch: range(10 * rank + epoch, 10 * rank + epoch + 24))),
        together(KERAS, reads(lambda rank, epoch: [epoch, 2, 3] * (8 if rank < 2 else 16), on=ALL)),  # twins
        0,
        "Of 48 samples in one epoch, 14 are read again, in place of others.",
    ),
    Example(
        pipelines.ArraysInOneOrder,
        together(KERAS, reads(lambda rank, epoch: range(48)[rank::2])),
        KERAS,
        2,
        "fit was asked to shuffle, but this epoch has the same order as the one before.\n"
        "Keras 3 on TensorFlow does that with arrays, with or without a strategy.",
    ),
    Example(
        metrics.NotReduced,
        together(logs("val_loss", 0.5, 0.7, 0.6), logs("val_accuracy", 0.8, None, 0.9)),
        logs("val_loss", 0.6, None, 0.6),
        3,
        "val_loss is logged as 0.5, and by the reference as 0.6.\n"
        "It covers one rank's samples.\nLikewise: val_accuracy.",
    ),
    Example(
        metrics.RunningFigure,
        logs("cost", 2.0, 2.2, 2.1, source="wandb"),
        logs("loss", 0.5, 0.7, 0.6, source="wandb"),  # whatever its name, it is none of the steps' losses
        3,
        "cost is logged as 2, and by the reference as 2.1.\nIt covers one rank's samples.",
    ),
    Example(
        metrics.ReducedWrongly,
        logs("val_loss", 0.5, 0.5, 0.6),
        logs("val_loss", 0.6123, 0.6123, 0.6124),  # a logger's rounding
        3,
        "val_loss is logged as 0.5, and by the reference as 0.6.",
    ),
    Example(
        nothing_compared.NothingCompared,
        times("gradient", 0, on=ALL),
        times("gradient", 0, on=ALL, at=[0, 1, 2]),
        None,
        "Every gradient is zero, so nothing was compared.",
    ),
    Example(
        nothing_compared.NothingCompared,
        traces(ALONE, steps=[], passes=[]),
        traces(ALONE, steps=lambda rank, trace: trace.steps[:1]),
        None,
        "The reference made no optimizer step, so nothing was compared.",
    ),
]
