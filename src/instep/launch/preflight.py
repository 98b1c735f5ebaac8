"""Proves, before any training, that the provisioned ranks can start, share the run's folder and reach each other."""

from dataclasses import replace

from instep.errors import MachineError
from instep.launch.software import framework_of
from instep.launch.training import Runner, count_ranks
from instep.records.guarding import Guarding
from instep.records.messages import Proof
from instep.records.setups import Setup, Training

NO_FRAMEWORK = "Collectives: not proved, as the interpreter has neither torch nor TensorFlow."
_TIMEOUT_SECONDS = 600


def train(runner: Runner, setup: Setup) -> Training:
    """Under the set-up's interpreter and variables."""
    probing = replace(
        setup,
        script=None,
        command=(),
        module="instep.probe.proof",
        args=(framework_of(setup),),
        timeout=_TIMEOUT_SECONDS,
        max_steps=None,
        trackers=False,
    )
    return runner.train("preflight", probing)


def judge_training(training: Training) -> list[str]:
    """What was proved. Raises MachineError for what proves false."""
    setup = training.setup
    if not training.ok:
        raise MachineError(
            f"The preflight's collectives broke on {count_ranks(setup.ranks)}. {training.message} "
            f"Logs: {training.files.root}"
        )
    return [
        f"Devices: {count_ranks(setup.ranks)} on {replace(training.given, backend='').describe()}",
        _guard(Guarding.read(training.files) or Guarding()),
        *judge(training.files.proofs(), setup.ranks),
    ]


def _guard(guarding: Guarding) -> str:
    return f"Guard: {guarding.guard}" + "".join(f" (not {reason})" for reason in guarding.unavailable)


def judge(proofs: dict[int, Proof], ranks: int) -> list[str]:
    if silent := [rank for rank in range(ranks) if rank not in proofs]:
        raise MachineError(f"Rank {silent[0]} left no answer in the run's folder. Every node must see INSTEP_HOME.")
    versions: dict[str, dict[str, str]] = {}
    for rank in range(ranks):
        versions.setdefault(proofs[rank].node, {}).update(proofs[rank].versions)
    described = {node: ", ".join(map(" ".join, found.items())) for node, found in versions.items()}
    if len(set(described.values())) > 1:
        lines = [f"Versions differ. On {node}: {text}" for node, text in described.items()]
    else:
        lines = [f"Versions: {next(iter(described.values()))}"]
    lines.append(f"Run folder: read and written on {', '.join(versions)}")

    tried = {rank: proof.collectives for rank, proof in sorted(proofs.items()) if proof.collectives}
    if not tried:
        return [*lines, NO_FRAMEWORK]
    for rank, proof in tried.items():
        for what, found, expected in (
            ("a sum of ones", proof.sum, ranks),
            ("the mean of the ranks", proof.mean, (ranks - 1) / 2),
            ("a gather of the ranks", proof.gather, list(range(ranks))),
        ):
            if found != expected:
                raise MachineError(
                    f"The collectives are wrong: on rank {rank} ({proofs[rank].node}), {what} over {proof.over} gave "
                    f"{found}, not {expected}. No verdict from these devices could be trusted."
                )
    first = next(iter(tried.values()))
    return [
        *lines,
        f"Collectives over {first.over}: a sum of ones is {first.sum:g}, the mean of the ranks is "
        f"{first.mean:g}, a gather comes in rank order",
    ]
