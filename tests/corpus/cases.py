"""The corpus: scripts with the outcome that each must get. `python tests/corpus/score.py` runs them all."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"


@dataclass(frozen=True)
class Case:
    command: str
    verdict: str = "pass"
    faults: tuple = ()  # (cause, stage, first step), in the order of the report
    notes: tuple = ()  # causes that must be among the notes
    without: tuple = ()  # and those that must not
    ranks: int = 2
    steps: int | None = None
    always: bool = False  # CI runs it, though it isn't the first case of a cause
    module: str | None = None  # of the first fault
    line: str | None = None  # a part of its line's text

    @property
    def id(self):
        return f"{self.command} x{self.ranks}"

    def words(self, folder):
        script, *args = self.command.split()
        return [SCRIPTS / script, *args]

    def run(self, folder, python=None):
        """The result JSON of `instep check`, with what it printed under "printed"."""
        options = ["--cpu", f"--ranks={self.ranks}", "--timeout=900", f"--json={folder / 'result.json'}"]
        options += [f"--steps={self.steps}"] * bool(self.steps)
        options += [f"--python={python}"] * bool(python)
        words = self.words(folder)
        done = subprocess.run(
            [sys.executable, "-m", "instep", "check", *options, *words],
            cwd=words[0].parent,
            env=os.environ | {"INSTEP_HOME": str(folder / "home")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (folder / "result.json").exists(), done.stdout
        return json.loads((folder / "result.json").read_text()) | {"printed": done.stdout}

    def mistakes(self, result):
        faults = tuple((f["cause"], f["stage"], f["step"]) for f in result["findings"] if f["severity"] == "fault")
        notes = {finding["cause"] for finding in result["findings"] if finding["severity"] == "note"}
        wrong = [f"verdict {result['verdict']}"] * (result["verdict"] != self.verdict)
        wrong += [f"faults {faults}"] * (faults != self.faults)
        wrong += [f"note {cause}" for cause in self.without if cause in notes]
        wrong += ["a warning above the report"] * ("RuntimeWarning" in result["printed"])
        wrong += self.misplaced(result) if faults and (self.module or self.line) else []
        return wrong + [f"no note {cause}" for cause in self.notes if cause not in notes]

    def misplaced(self, result):
        first = result["findings"][0]
        text = first["lines"][0]["text"] if first["lines"] else None
        is_the_line = self.line in (text or "") if self.line else text is None
        return [f"module {first['module']}"] * (first["module"] != self.module) + [f"line {text}"] * (not is_the_line)


@dataclass(frozen=True)
class Written(Case):
    source: str = ""

    def words(self, folder):
        (script := folder / "project" / "train.py").parent.mkdir(exist_ok=True)
        script.write_text(self.source)
        return [script]


def healthy(command, *notes, **more):
    return Case(command, notes=notes, **more)


def faulty(command, *faults, **more):
    return Case(command, "fail", tuple(zip(faults[::3], faults[1::3], faults[2::3], strict=True)), **more)


def undecided(command, cause, **more):
    return Case(command, "inconclusive", notes=(cause,), **more)


CASES = [
    healthy("classifier.py", always=True),
    healthy("classifier.py --samples 250", "padded-samples", ranks=3),
    healthy("classifier.py --samples 250 --with drop-last", ranks=4),
    healthy("classifier.py --samples 1000000"),
    healthy("classifier.py --batch-size 48 --with global-batch", ranks=3),
    healthy("classifier.py --accumulate 4 --with divided-accumulation no-sync"),
    healthy("classifier.py --accumulate 3 --samples 4000 --with no-sync", steps=12),
    healthy("classifier.py --accumulate 16 --batch-size 2 --samples 4000", steps=9),
    healthy("classifier.py --with shuffle-when-alone unseeded"),
    healthy("classifier.py --with summed-loss schedule-by-samples"),
    healthy("classifier.py --model dropout --with sum-over-ranks"),
    healthy("classifier.py --model dropout", "same-randomness"),
    healthy("classifier.py --model convnet --with channels-last", "batchnorm-per-rank"),
    healthy("classifier.py --model convnet --accumulate 2 --with divided-accumulation"),
    healthy("classifier.py --model convnet --with sync-batchnorm"),
    healthy("classifier.py --model instancenorm", "batchnorm-per-rank"),
    healthy("classifier.py --model resnet --optimizer sgd", steps=20),
    healthy("classifier.py --model deep"),
    healthy("classifier.py --model lazy"),
    healthy("classifier.py --model convnet --with trial-call"),
    healthy("classifier.py --with augmentation"),
    healthy("classifier.py --workers 2 --with augmentation"),
    healthy("classifier.py --with scaled-rate", "lr-scaled"),
    healthy("classifier.py --samples 245 --with uneven-last-batch", "unequal-weighting"),
    healthy("classifier.py --with autocast"),
    healthy("classifier.py --with bfloat16-weights"),
    healthy("classifier.py --with autocast scaler clipping"),
    healthy("classifier.py --with frozen zero-init unused"),
    healthy("classifier.py --with running-centre clamp"),
    healthy("classifier.py --optimizer slow-sgd"),
    healthy("classifier.py --optimizer muon"),
    healthy("classifier.py --optimizer zero"),
    healthy("classifier.py --with by-hand clipping"),
    healthy("classifier.py --with fsdp clipping"),
    healthy("classifier.py --with fsdp", ranks=3),
    healthy("classifier.py --with fsdp late-init", "start-differs"),
    healthy("classifier.py --with two-gpus"),
    healthy("classifier.py --with clock-seed", "start-differs"),
    healthy("classifier.py --with split"),
    healthy("classifier.py --with scaler overflow"),
    healthy("classifier.py --with by-hand autograd-grad"),
    healthy("classifier.py --model dropout --with compile"),
    healthy("classifier.py --model convnet --with compile"),
    healthy("classifier.py --with inductor"),
    healthy("language_model.py"),
    healthy("language_model.py --sparse"),
    healthy("language_model.py --masked --equal-lengths"),
    healthy("language_model.py --masked"),
    healthy("seeded_by_rank.py average", "ranks-start-apart"),
    healthy("seeded_by_rank.py drop-path", without=("same-randomness",)),
    healthy("seeded_by_rank.py drop-path same-seed", "same-randomness"),
    healthy("no_loader.py slice batchnorm"),
    healthy("no_loader.py per-rank", ranks=3),
    healthy("no_loader.py random"),
    healthy("no_loader.py literal"),
    healthy("no_loader.py numpy"),
    healthy("no_loader.py fixed", always=True),
    healthy("generative.py random-slopes"),
    healthy("no_loader.py accumulated", ranks=3),
    healthy("own_data.py stream"),
    healthy("own_data.py stream-in-blocks"),
    healthy("own_data.py subset"),
    healthy("own_data.py subset evaluated"),
    healthy("own_data.py made-per-rank"),
    healthy("own_data.py sliced"),
    healthy("own_data.py split-up"),
    healthy("own_data.py sliced split-up"),
    healthy("own_data.py oddly-named", "gradient-scale"),
    healthy("generative.py vae"),
    healthy("generative.py vae same-seed", "same-randomness"),
    healthy("generative.py gan"),
    healthy("generative.py random-partners"),
    healthy("generative.py crops", always=True),
    healthy("generative.py contrastive"),
    healthy("evaluated.py exact 21", "metric-not-reduced"),
    healthy("evaluated.py exact 601"),
    healthy("evaluated.py sampler 600"),
    healthy("evaluated.py on-rank-0 21"),
    healthy("evaluated.py mean-of-batches 22"),
    healthy("spawned.py", always=True),
    healthy("spawned.py one-by-one"),
    healthy("spawned.py alone-in-the-parent", "start-differs"),
    healthy("with_lightning.py"),
    healthy("with_fabric.py"),
    healthy("with_accelerate.py", always=True),
    healthy("with_trainer.py"),
    healthy("with_trainer.py lora", always=True),
    faulty("classifier.py --with unseeded by-hand", "ranks-start-apart", "init", 0),
    faulty("seeded_by_rank.py teacher", "ranks-start-apart", "init", 0),
    faulty("seeded_by_rank.py average times-world", "gradient-scale", "gradient", 0),
    faulty("classifier.py --fault seed-by-world", "start-differs", "init", 0),
    faulty("classifier.py --fault no-sampler", "not-sharded", "data", 0, line="loader = DataLoader("),
    faulty("classifier.py --with unseeded --fault no-sampler", "not-sharded", "data", 0),
    faulty("own_data.py stream-ignores-rank", "not-sharded", "data", 0),
    faulty("no_loader.py whole", "not-sharded", "data", 0),
    faulty("classifier.py --fault seed-by-rank", "shards-overlap", "data", 0),
    faulty("own_data.py stream-ignores-workers", "shards-overlap", "data", 0),
    faulty("classifier.py --with unseeded split", "shards-overlap", "data", 0),
    faulty("classifier.py --fault sharded-twice", "samples-missing", "data", 0),
    faulty("own_data.py stream-sharded-twice", "samples-missing", "data", 0),
    faulty("with_accelerate.py sharded-twice", "samples-missing", "data", 0, always=True),
    faulty("classifier.py --fault no-set-epoch", "same-order-every-epoch", "data", 8, line="in enumerate(loader)"),
    faulty(
        "classifier.py --samples 1000000 --fault no-set-epoch", "same-order-every-epoch", "data", 31250, always=True
    ),
    faulty("generative.py local-negatives", "loss-differs", "loss", 0, line="queries @ keys.T"),
    faulty("generative.py local-negatives shuffled", "loss-differs", "loss", 0, always=True),
    faulty("classifier.py --fault penalty-per-rank", "loss-differs", "loss", 0, line="0.01 * world"),
    faulty("classifier.py --model dropout --fault eval-mode-on-rank-0", "loss-differs", "loss", 8),
    faulty("classifier.py --fault bypass", "gradients-not-synced", "gradient", 0, line="logits = (net if"),
    faulty("classifier.py --fault swapped", "gradients-not-synced", "gradient", 0),
    faulty("classifier.py --fault always-no-sync", "gradients-not-synced", "gradient", 0),
    faulty("spawned.py times-world", "gradient-scale", "gradient", 0),
    faulty("spawned.py one-by-one by-option times-world", "gradient-scale", "gradient", 0, always=True),
    faulty("spawned.py bypass", "gradients-not-synced", "gradient", 0),
    faulty(
        "classifier.py --with clipping --fault times-world", "gradient-scale", "gradient", 0, line="loss = loss * world"
    ),
    faulty("classifier.py --with by-hand --fault sum-not-mean", "gradient-scale", "gradient", 0, ranks=3),
    faulty(
        "classifier.py --accumulate 4 --with divided-accumulation --fault accumulation-twice",
        "gradient-scale",
        "gradient",
        0,
    ),
    faulty("generative.py gather-outside-autograd", "gradient-scale", "gradient", 0),
    faulty("classifier.py --fault one-percent", "gradient-scale", "gradient", 0, line="gradient * 1.01", module="head"),
    faulty("classifier.py --model resnet --fault one-percent", "gradient-scale", "gradient", 0, steps=10),
    faulty("language_model.py --mean-per-rank", "unequal-weighting", "gradient", 0),
    faulty("language_model.py --mean-per-rank --masked", "unequal-weighting", "gradient", 0),
    faulty("no_loader.py 31-and-33", "unequal-weighting", "gradient", 0),
    faulty("no_loader.py 31-and-33 autocast", "unequal-weighting", "gradient", 0),
    faulty("with_trainer.py mean-per-rank", "unequal-weighting", "gradient", 0),
    faulty(
        "classifier.py --with by-hand --fault clip-first", "clipped-per-rank", "gradient", 0, line="clip_grad_norm_"
    ),
    faulty("classifier.py --with by-hand --fault clip-first-by-hand", "clipped-per-rank", "gradient", 0),
    faulty("classifier.py --with fsdp --fault clip-by-shard", "clipped-per-rank", "gradient", 0),
    faulty(
        "classifier.py --fault noisy-backward", "gradient-differs", "gradient", 0, line="gradient.flip", module="head"
    ),
    faulty("classifier.py --model deep --fault noisy-backward", "gradient-differs", "gradient", 0),
    faulty("classifier.py --fault scheduler-per-rank", "schedule-differs", "lr", 1),
    faulty("classifier.py --samples 4000 --fault scheduler-per-rank", "schedule-differs", "lr", 1),
    faulty("classifier.py --fault scheduler-on-rank-0", "schedule-differs", "lr", 1),
    faulty("evaluated.py plateau 21", "schedule-differs", "lr", 6),
    faulty("classifier.py --fault stale-optimizer", "not-updated", "update", 0),
    faulty("classifier.py --fault decay-by-world", "update-differs", "update", 0),
    faulty("classifier.py --fault clamp-on-rank-0", "update-differs", "update", 0),
    faulty("classifier.py --fault running-centre", "buffer-differs", "buffer", 0),
    faulty("evaluated.py not-reduced 20", "metric-not-reduced", "metric", 5, line='add_scalar("val_loss"'),
    faulty("evaluated.py reduced-and-ignored 20", "metric-not-reduced", "metric", 5),
    faulty("with_lightning.py local", "metric-not-reduced", "metric", 62, always=True, line="self.log("),
    faulty("evaluated.py sampler 21", "metric-differs", "metric", 5),
    faulty("evaluated.py sampler 601", "metric-differs", "metric", 5),
    faulty("with_accelerate.py padding-counted", "metric-differs", "metric", 31),
    faulty("classifier.py --fault stop-on-rank-0", "ranks-diverge", "control", 8),
    faulty("classifier.py --fault barrier-on-rank-1", "ranks-diverge", "control", 8),
    faulty("classifier.py --samples 993 --fault uneven-shards --epochs 2", "ranks-diverge", "control", 62),
    faulty("classifier.py --fault nan", "not-finite", "loss", 3),
    faulty(
        "classifier.py --fault bypass times-world scheduler-per-rank no-set-epoch",
        *("gradients-not-synced", "gradient", 0, "gradient-scale", "gradient", 0),
        *("schedule-differs", "lr", 1, "same-order-every-epoch", "data", 8),
    ),
    undecided("no_loader.py sized-by-ranks", "data-differs"),
    undecided("classifier.py --fault zero-loss", "nothing-learned"),
    undecided("classifier.py --epochs 0", "nothing-learned"),
    undecided("classifier.py --optimizer lbfgs", "unsupported"),
]
