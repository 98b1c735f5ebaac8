"""Libraries import under the probe, before or after torch, and have all that the probe must patch."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from instep.records.plan import Plan

SCRIPTS = Path(__file__).parent / "scripts"
EVERY_PATCH = Plan.step_check(3).confirming()

TORCH = [
    *(f"torch.distributed.{name}" for name in ("optim", "fsdp", "checkpoint.state_dict", "tensor.parallel", "rpc")),
    *(f"torch.distributed.{name}" for name in ("pipelining", "run", "nn", "algorithms.model_averaging.averagers")),
    *(
        f"torch.{name}"
        for name in ("_dynamo", "export", "fx", "onnx", "ao.quantization", "nn.attention.flex_attention")
    ),
    *(f"torch.{name}" for name in ("optim.swa_utils", "profiler", "utils.checkpoint", "utils.tensorboard")),
]
LIBRARIES = ["ignite.engine", "ignite.distributed", "ignite.handlers", "torchmetrics", "accelerate", "lightning"]
LIBRARIES += ["pytorch_lightning", "transformers.trainer", "peft", "safetensors.torch", "wandb", "mlflow"]
KERAS = ["keras", "tf_keras", "tensorflow"]


def each(*cases, mark):
    return [pytest.param(case, id=" ".join(case[:2]), marks=mark) for case in cases]


@pytest.mark.parametrize(
    "modules",
    [
        *each(
            ["torch", *TORCH, *LIBRARIES, *KERAS], ["keras", "lightning"], ["ignite", "torch"], mark=pytest.mark.slow
        ),
        *each(*([name, "torch"] for name in [*TORCH, *LIBRARIES, *KERAS]), mark=pytest.mark.exhaustive),
        *each(*(["torch", name] for name in [*LIBRARIES, *KERAS]), mark=pytest.mark.exhaustive),
    ],
)
def test_libraries_import_and_lack_no_patch(train, modules):
    assert train(SCRIPTS / "imports.py", EVERY_PATCH, *modules).traces[0].facts.missing_patches == ()


@pytest.mark.slow
def test_keras_on_torch_lacks_no_patch_in_a_reference(train, tmp_path):
    plan = replace(EVERY_PATCH, is_reference=True)
    training = train(SCRIPTS / "imports.py", plan, "keras", env={"KERAS_BACKEND": "torch"})
    assert training.traces[0].facts.missing_patches == ()


@pytest.mark.slow
def test_torchscript_compiles_what_the_probe_has_patched(train):
    assert train(SCRIPTS / "scripted.py", EVERY_PATCH).status == "finished"


@pytest.mark.slow
def test_a_missing_patch_leaves_the_step_check_undecided(tmp_path):
    # A release of Accelerate in which `log` has another name.
    library = tmp_path / "site-packages" / "accelerate"
    library.mkdir(parents=True)
    (library / "__init__.py").write_text("from accelerate.accelerator import Accelerator")
    (library / "accelerator.py").write_text("class Accelerator:\n    def track(self): ...")
    (tmp_path / "train.py").write_text(f"import accelerate\n{(SCRIPTS / 'eventful.py').read_text()}")
    done = subprocess.run(
        [sys.executable, "-m", "instep", "check", "--cpu", "--steps=3", "train.py", str(tmp_path)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(library.parent), "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("INCONCLUSIVE"), done.stdout + done.stderr
    assert "accelerate.accelerator.Accelerator.log" in done.stdout
