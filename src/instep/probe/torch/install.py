"""Sets the probe up, right after the script has imported torch: the adapter, the controls, and then the observers."""

from __future__ import annotations

import torch

from instep.probe import options
from instep.probe.session import Session
from instep.probe.torch import compilers, stand_in
from instep.probe.torch.adapter import calls, idle_steps, shutdown
from instep.probe.torch.adapter.deepspeed import DeepSpeed
from instep.probe.torch.adapter.draws import Draws
from instep.probe.torch.adapter.every_call import EveryCall
from instep.probe.torch.adapter.fetching import Fetching
from instep.probe.torch.adapter.fsdp1 import Fsdp1
from instep.probe.torch.adapter.gradients import Gradients
from instep.probe.torch.adapter.group import Group
from instep.probe.torch.adapter.launchers import Launchers
from instep.probe.torch.adapter.links import Links
from instep.probe.torch.adapter.loaders import Loaders
from instep.probe.torch.adapter.loop import Loop
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.adapter.operations import Operations
from instep.probe.torch.adapter.passes import Passes
from instep.probe.torch.adapter.phases import Phases
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.controls import dropout, kinks, permutations, precision, seeded_samples, whole_batches
from instep.probe.torch.controls.batchnorm import BatchNormByRank, ResetStatistics, ignore_the_batch
from instep.probe.torch.controls.epochs import ListedEpochs
from instep.probe.torch.controls.matched_samples import MatchedSamples
from instep.probe.torch.controls.pins import Pins
from instep.probe.torch.controls.replayed_draws import ReplayedDraws
from instep.probe.torch.controls.replayed_tape import ReplayedTape
from instep.probe.torch.controls.shaken_evaluation import ShakenEvaluation
from instep.probe.torch.controls.shards import Shards
from instep.probe.torch.controls.start import RedrawnWeights, RescaledWeights
from instep.probe.torch.events import Gradient, Operation
from instep.probe.torch.observers import divisors, layers, lines, precisions, strips
from instep.probe.torch.observers.backward_passes import BackwardObserver
from instep.probe.torch.observers.clean_inputs import CleanInputObserver
from instep.probe.torch.observers.computation import ComputationObserver
from instep.probe.torch.observers.engines import EngineObserver
from instep.probe.torch.observers.means import MeanObserver
from instep.probe.torch.observers.own_gradients import OwnGradientObserver
from instep.probe.torch.observers.randomness import RandomnessObserver
from instep.probe.torch.observers.reductions import ReductionObserver
from instep.probe.torch.observers.samples import SampleObserver
from instep.probe.torch.observers.schedules import ScheduleObserver
from instep.probe.torch.observers.steps import StepObserver
from instep.probe.torch.observers.tapes import TapeObserver
from instep.probe.torch.observers.tensors import TensorObserver
from instep.probe.torch.observers.unoptimized import UnoptimizedObserver


def install(session: Session) -> None:
    plan = session.plan
    compilers.install()
    session.while_waiting.append(compilers.load)
    if not plan.gpu:
        stand_in.install()
    Launchers(session)
    shutdown.install()
    idle_steps.install()
    group, models, fetching, passes = Group(session), Models(session), Fetching(session), Passes(session)
    Loaders(session, passes)
    if torch.distributed.is_available():
        Links(session, models)
    weights, draws = Weights(session, models), Draws(session, fetching)
    _control(session, models, weights, fetching, draws)
    _observe(session, models, weights, passes, draws)
    options.install(session)
    if plan.restart:
        from instep.probe.torch.restarts import install as restarts

        restarts.install(session, group, models, weights.holdings)
    if plan.is_timed:
        Phases(session)
    # These patch only what somebody listens to, so they come last.
    DeepSpeed(session, models, weights.holdings, Loop(session, group, fetching, passes))
    Fsdp1(session, models, weights.holdings)
    calls.install(session, models)
    if session.events.is_heard(Gradient):
        Gradients(session, models)
    if session.events.is_heard(Operation):
        Operations(session)
    if wanted := plan.observed.computation:
        records = range(wanted[0], wanted[-1] + 1)
        ComputationObserver(session, models, records)
        EveryCall(session, models, fetching, records)


def _control(session: Session, models: Models, weights: Weights, fetching: Fetching, draws: Draws) -> None:
    controls = session.plan.controls
    if session.plan.is_reference:
        shards = Shards(session)
        if controls.matched_samples:
            MatchedSamples(session)
            whole_batches.install(session)
        if controls.replayed_draws:
            ReplayedDraws(session, draws, shards)
        if controls.other_permutations:
            permutations.install(session)
        if controls.replayed_tape:
            ReplayedTape(session)
        if controls.batchnorm_by_rank:
            BatchNormByRank(session, models, weights, shards)
    if controls.read_ahead or controls.short_epochs:
        ListedEpochs(session, fetching)
    if controls.seeded_samples:
        seeded_samples.install(session)
    if controls.no_dropout:
        dropout.install(session)
    if controls.float32:
        precision.install(session, models)
    if controls.no_low_rank:
        precision.leave_out_hooks(session, "powerSGD")
    if controls.no_compile:
        compilers.turn_off()
    if controls.no_statistics:
        ignore_the_batch()
    if controls.shaken_evaluation:
        ShakenEvaluation(session)
    if controls.smooth_kinks:
        kinks.install()
    if controls.redrawn_weights:
        RedrawnWeights(session, weights)
    if controls.rescaled_weights or controls.nudged_weights:
        RescaledWeights(session, weights)
    if controls.pinned_weights:
        Pins(session, weights)
    if controls.reset_statistics:
        ResetStatistics(session, models, weights)


def _observe(session: Session, models: Models, weights: Weights, passes: Passes, draws: Draws) -> None:
    observed = session.plan.observed
    SampleObserver(session, passes)
    layers.install(session, weights)
    if observed.tensors:
        TensorObserver(session, models, weights)
        UnoptimizedObserver(session, models, weights)
        EngineObserver(session)
        divisors.install(session)
        lines.install(session)
    else:
        precisions.install(session)
    if observed.strips:
        strips.install(session, models)
    if observed.own_gradients:
        OwnGradientObserver(session, weights)
    if observed.tape:
        TapeObserver(session)
        MeanObserver(session)
        CleanInputObserver(session)
    if observed.backward_passes:
        BackwardObserver(session, weights)
    if observed.reductions:
        ReductionObserver(session, weights)
    ScheduleObserver(session)
    RandomnessObserver(session, draws)
    StepObserver(session)  # last, as it writes what the others have filled in
