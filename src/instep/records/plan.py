"""What the orchestrator asks of the probe in one training."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from instep.records.folders import TrainingFolder

PLAN_VARIABLE = "INSTEP_PLAN"


@dataclass(frozen=True)
class Plan:
    folder: str = ""
    temporary: str = ""  # the training's own TMPDIR
    pinned: bool = False  # the step check; otherwise a full run, which only records
    ranks: int = 1
    force_ranks: bool = True  # hold a script or command that starts its own ranks to that number
    layout: str = "ranks"  # "ranks": a process each. "command": it starts them itself
    seed: int = 0
    steps: int | None = None  # the budget
    gpu: bool = False
    trackers: bool = False  # let the script reach its experiment trackers
    guided: bool = False  # a reference: it waits for the guide and takes the candidate's samples
    # Set by the procedure of the step check, as it learns about the script.
    spare_devices: int = 0  # shown to a reference whose script refuses to run with one
    redrawn: dict[str, float] = field(default_factory=dict)  # weights to start from the probe's noise, by their RMS
    pin_seed: int = 0
    confirming: bool = False  # smooth the kinks of ReLU and max pooling, and record each backward pass's gradient
    nudged: bool = False  # move the weights by an ulp, to measure what rounding alone does
    export: bool = False  # keep the samples themselves, as indices won't find them on the other side
    accumulation: int = 1  # batches per step: shortened epochs keep their length modulo this
    whole_loaders: list[str] = field(default_factory=list)  # never shortened
    # Set by the checks of checkpoints.
    restart: str = ""  # this training's part in them: "unbroken" or "restarted", "saving" or "reloading"
    snapshots_after: int = 0  # steps before which no checkpoint is restarted from
    saved_by: str = ""  # the folder of the training whose checkpoints are reloaded

    @property
    def files(self) -> TrainingFolder:
        return TrainingFolder(Path(self.folder))

    @classmethod
    def load(cls, path: str) -> Plan:
        return cls(**json.loads(Path(path).read_bytes()))
