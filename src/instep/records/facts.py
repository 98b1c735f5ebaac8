"""What is true of a whole training, as one rank saw it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, TypeVar

_Item = TypeVar("_Item")
PERMUTATIONS = ("torch.randperm", "numpy.random.permutation")  # a draw's site begins with its function

# How ranks compute one model together. In its forward pass they add up, gather or exchange activations, or do some of
# that in the "backward" pass alone. Each "attends" to the others' positions, if those are shaped as keys are. They are
# on one "mesh" of DTensors, or in one of torch's "pipeline"s. Or one rank "feeds" the other its output.
LinkKind = Literal["sums", "gathers", "exchanges", "backward", "attends", "mesh", "pipeline", "feeds"]


class Applied(str, Enum):
    """A change that took effect in a training. The values are what traces store."""

    NO_DROPOUT = "dropout off"
    NO_AUTOCAST = "float32 in place of autocast"
    NO_HALF_PRECISION = "float32 in place of half precision"
    NO_MIXED_PRECISION = "mixed precision off"
    NO_COMPRESSION = "gradient compression off"
    NO_XLA = "XLA off"
    NOT_COMPILED = "the reference not compiled"
    UNCOMPILED = "torch.compile off"
    REPLAYED_DRAWS = "the ranks' random draws replayed"
    SEEDED_NOISE = "noise seeded per sample"
    COPIED_SAMPLES = "the candidate's samples copied to the reference"
    CPU_FOR_CUDA = "the CPU stands in for CUDA"
    GLOO_FOR_NCCL = "gloo stands in for NCCL"
    DDP_FOR_FSDP = "DDP stands in for Accelerate's FSDP"
    SYNC_BATCHNORM_ON_GLOO = "SyncBatchNorm on gloo"


@dataclass
class Facts:
    """The fields' names are what traces store."""

    budget: int | None = None  # of steps
    controls: tuple[Applied, ...] = ()
    blocked: tuple[str, ...] = ()  # what was kept from the network
    unsupported: tuple[str, ...] = ()  # set-ups that the probe can't vouch for
    missing_patches: tuple[str, ...] = ()  # functions that a verdict needs watched, and this version of a library lacks
    # The model.
    dropout: bool = False
    batchnorm: bool = False  # that takes its statistics over one rank's batch
    batchnorm_layers: tuple[str, ...] = ()  # by the names of their weights
    batchnorm_sizes: tuple[int, ...] = ()  # of the batches that they saw until the first step ended
    batchnorm_buffers: tuple[str, ...] = ()
    synchronized_batchnorm: bool = False
    instancenorm: bool = False  # that keeps running statistics
    instancenorm_buffers: tuple[str, ...] = ()
    initialised_in_shards: bool = False  # it was sharded before it had values
    low_precision: str = ""  # the weights' half-precision type, where they could not be widened
    precisions: tuple[str, ...] = ()  # those below float32 that a full run computes in: "TF32", "float16", "bfloat16"
    engine: str = ""  # a library that keeps the weights in flat buffers, such as "FSDP1"
    aliases: tuple[tuple[str, str], ...] = ()  # a tied weight's further name, and its first
    chunks: tuple[tuple[str, int], ...] = ()  # the prefix of each model's names, and its place among the stages
    strays: tuple[tuple[str, int], ...] = ()  # weights that are in another stage than their prefix says
    # A model that is spread over ranks.
    links: tuple[tuple[Any, ...], ...] = ()  # a `LinkKind`, and then the ranks
    mesh: tuple[tuple[str, int], ...] = ()  # the rank's place on each named dimension of the script's device mesh
    stages: tuple[int, ...] = ()  # of one of torch's pipelines, that the rank holds
    pipelined: bool = False
    compiled: bool = False  # by torch.compile, which hides links
    placed: bool = False  # by `Controls.placements`
    parts_cover: tuple[str, ...] = ()  # the tensors in `Step.parts`, unless all are
    # The loop.
    ddp: bool = False
    ddp_called: bool = False  # the wrapper, and not just the model in it
    nested_backward: bool = False  # as under reentrant checkpointing
    clips: bool = False
    clips_in_vain: bool = False  # the script clips once the engine has taken the gradients, and that does not
    divides_twice: int = 0  # the accumulation count, if the script divides its loss by it and the engine does so again
    divides_a_sum: bool = False  # then that number may as well be a count of terms or of samples
    rate_follows_metric: bool = False
    evaluates: bool = False
    half_reduction: bool = False  # gradients may be rounded to half precision on their way between the ranks
    reduces_in_step: bool = False  # the optimizer calls collectives itself, and nothing else reduces for it
    inference: tuple[tuple[int, float], ...] = ()  # the samples and seconds of each evaluation pass
    # Samples and randomness.
    augmentation: bool = False
    draws: tuple[str, ...] = ()  # the lines that draw random numbers in each step
    unmatched_draws: tuple[str, ...] = ()  # those that can't be made the same on both sides
    random_evaluation: bool = False
    samples_choices: bool = False  # it draws from categorical distributions, as in generating text
    exported: bool = False  # the samples themselves were kept for the reference
    wrong_batch: bool = False  # a reference stopped, as its first step had another size than the candidate's
    batch_options: tuple[str, ...] = ()  # the script's own options whose value is the size of its batches
    given_option: str = ""  # the one that a reference was given, with its value
    enlarged: float = 0.0  # a reference's batches, as a multiple of what its script asked for, if they are larger
    # Keras.
    fit: bool = False
    xla: bool = False
    keras_on_torch: bool = False
    no_parts: bool = False  # a backward pass's own gradient can't be seen
    batch_sizes: tuple[int, ...] = ()  # the global batch of each call that named one
    lengths: tuple[tuple[int, int], ...] = ()  # of each input of `fit`: the steps asked for, and a PyDataset's length
    synchronized_buffers: tuple[str, ...] = ()
    masked_batchnorm: bool = False

    @classmethod
    def of_any(cls, ranks: Iterable[Facts]) -> Facts:
        """What holds on any of the ranks: each item once, and otherwise the first value that is set."""
        merged = cls()
        for facts in ranks:
            for name, known in vars(merged).items():
                value = getattr(facts, name)
                setattr(merged, name, including(known, *value) if isinstance(known, tuple) else known or value)
        return merged


def including(known: tuple[_Item, ...], *items: _Item) -> tuple[_Item, ...]:
    return tuple(dict.fromkeys((*known, *items)))
