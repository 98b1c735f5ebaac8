"""What a restart under Keras must restore, and what Keras gives a script no means to."""

from collections.abc import Iterator
from dataclasses import replace

from instep.gates.resume.comparing import (
    Pairs,
    continuation,
    differing,
    fault_of,
    lost_buffers,
    lost_state,
    note_of,
    other_length,
    other_rates,
    other_samples,
    tensors_kept,
)
from instep.probe.checkpoints import Turn
from instep.records.results import Finding

HINTS = {
    "weights-not-restored": "Save the whole model, and load it on every worker before the first step.",
    "optimizer-state": "Use BackupAndRestore, a .keras file, or a tf.train.Checkpoint that holds the optimizer. Don't "
    "compile with a new optimizer after loading, and call optimizer.build(model.trainable_variables) before "
    "load_weights. A SavedModel doesn't bring it back.",
    "sampler-state": "Keras and TensorFlow restore neither the shuffling nor the place in the data. For the weights to "
    "be compared further, check a run without shuffling and augmentation.",
    "scheduler-state": "A schedule goes by optimizer.iterations, and LearningRateScheduler by the epoch: restore the "
    "optimizer, and give fit its initial_epoch.",
    "progress-state": "Give fit the number of finished epochs as initial_epoch, or use BackupAndRestore. In a loop of "
    "your own, keep the count in the checkpoint.",
    "other-state": "Look for a counter or running figure in a layer or callback, and make it a weight with add_weight.",
    "random-state": "For the weights to be compared further, check a run without random layers.",
}


def judge_under_keras(
    pairs: Pairs, rate_before: list[float], left: int, made: int, whole: bool, adaptive: bool
) -> list[Finding]:
    """What Keras gives a script no means to restore is a note: the data's order, generators and callbacks."""
    ours, theirs = pairs[0][0]
    found = list(lost_state(pairs))
    # A model that is built by its first call has no buffers to show before it.
    if ours.buffers.keys() == theirs.buffers.keys() and not any(one.cause == "weights-not-restored" for one in found):
        found += lost_buffers(pairs)
    if misplaced := list(_place_in_fit(pairs[0], left, made, countable=whole and not ours.stops_early)):
        return _faults_or_notes(found + misplaced)  # its steps are not the unbroken run's, so all else differs
    for finding in other_rates(pairs, set(), first_only=False):
        # A checkpoint may be written just before ReduceLROnPlateau lowers the rate.
        if adaptive and (finding.step != ours.step or theirs.lr == rate_before):
            message = "ReduceLROnPlateau starts afresh, as in any restart, and the rate differs from this step on."
            finding = note_of("callback-state", finding.step or 0, message)
        found.append(finding)
    effect = "so the weights were compared only at the restart"
    if other := next(other_samples(pairs), None):
        found.append(note_of("sampler-state", other.step or 0, f"The restarted training gets other samples, {effect}."))
    elif any(a.generators != b.generators for rank in pairs for a, b in rank):
        found.append(note_of("random-state", ours.step, f"The random generators' state is not restored, {effect}."))
    if not found:
        found += continuation(pairs)
    if whole and left != made:
        found.append(replace(other_length("callback-state", ours.step, left, made), severity="note"))
        found[-1].message += " EarlyStopping starts afresh, as in any restart."
    return _faults_or_notes(found)


def _faults_or_notes(findings: list[Finding]) -> list[Finding]:
    """Notes tell how far a pass reaches, and add nothing to a fault."""
    return [finding for finding in findings if finding.severity == "fault"] or findings


def _place_in_fit(pairs: list[tuple[Turn, Turn]], left: int, made: int, *, countable: bool) -> Iterator[Finding]:
    """Where the steps that are left can't be counted, the epochs that `fit` was asked for tell."""
    ours, theirs = pairs[0]
    more_epochs = theirs.epochs_left - ours.epochs_left if ours.epochs_left else 0
    shifted = more_epochs in (0, 1) and any(a.epochs_left != b.epochs_left for a, b in pairs)
    if ours.into_epoch and (made - left == ours.into_epoch if countable else shifted):
        message = (
            f"The restarted training begins the interrupted epoch again, from step {ours.step - ours.into_epoch}, "
            "so it was compared only at the restart."
        )
        yield replace(
            note_of("progress-state", ours.step, message), hint="Save at the ends of epochs to go on exactly."
        )
    elif countable and left != made:
        yield other_length("progress-state", ours.step, left, made)
    elif not countable and more_epochs:
        message = f"The restarted fit has {theirs.epochs_left} epochs to go, and the unbroken one {ours.epochs_left}."
        yield fault_of("progress-state", ours.step, message)


def only_builds(unbroken: list[Turn], restarted: list[Turn]) -> bool:
    """Whether the script makes one step just so that the optimizer has variables to load into."""
    if len(restarted) < 2 or restarted[1].first:
        return False
    first, second = (max(tensors_kept(turn, each) for turn in unbroken if turn.saved) for each in restarted[:2])
    moved_on = not differing(unbroken[1].weights, restarted[1].weights)  # as if it had begun anew
    return not moved_on and (second > first or not restarted[0].inputs)
