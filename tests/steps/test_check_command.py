"""`instep check` as users call it: every process starts from nothing."""

import importlib.util
import json
import shutil
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest
from corpus.cases import SCRIPTS

from instep import cli, configs

DEMO = Path(configs.__file__).parent / "demo" / "bypassed_wrapper.py"
SMALL = """
import os, sys, time
import torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
data = torch.randn(64, 4)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, {width}))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{before}
for step, x in enumerate(DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    {each_step}
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = cli.main(["check", "--cpu", "--json", "result.json", *map(str, words)])
        out, err = capsys.readouterr()
        result = Path("result.json")
        return code, out + err, json.loads(result.read_text()) if result.exists() else None

    return run


def small(name="train.py", before="", each_step="", width=3):
    Path(name).write_text(SMALL.format(before=before, each_step=each_step, width=width))
    return name


def test_the_demo_catches_its_fault_and_passes_the_mended_script(capsys):
    assert cli.main(["demo"]) == 0
    lines = capsys.readouterr().out.splitlines()
    report = lines[lines.index("FAIL  bypassed_wrapper.py: 2 ranks against 1 process") + 1 :]
    assert report[0] == (
        "Step 0, gradient: the ranks step with different gradients in 6 of 6 tensors (gradients-not-synced)."
    )
    assert report.pop(1).startswith("  bypassed_wrapper.py:")
    assert report[1].startswith("  First: encoder.0.weight, gap ")
    assert report[1].endswith("Each rank holds only its own.")
    assert report[2].endswith("Call model(x), not model.module(x).")
    assert report[3] == "Matched until then: initial weights, samples, loss."
    assert report[4] == "Controls: dropout off; reference batch 64 = 2 x 32."
    assert "PASS  bypassed_wrapper.py: 2 ranks against 1 process" in report
    assert "Covered: 40 steps, 6 tensors, 3 epochs." in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "absent.py does not exist"),
        (["."], "is a folder"),
        ([], "Name what to check"),
        (["--allow", "not-shared", DEMO], "Did you mean not-sharded?"),
        (["--ranks", "1", DEMO], "both sides would be the same"),
        (["--python", "no/python", DEMO], "The interpreter no/python does not exist"),
        (["--reference-env", "NAME", DEMO], "NAME=VALUE"),
        (["--", "no-such-program"], "no-such-program was not found"),
    ],
)
def test_wrong_usage_starts_nothing(check, instep_home, words, message):
    code, output, _ = check(*words)
    assert (code, message in output, "Traceback" in output) == (2, True, False), output
    assert list(instep_home.iterdir()) == []


def test_a_script_that_trains_nothing_does_not_pass(check):
    Path("hello.py").write_text("print('hello')")
    code, output, result = check("hello.py", "--ranks", "7")
    assert (code, result["findings"][0]["cause"]) == (3, "nothing-learned")
    assert "hello.py: 2 ranks" in output


def test_the_rank_that_died_first_is_shown(check):
    code, output, result = check(small(each_step="assert not (rank == 1 and step == 2), 'bad label'"))
    assert (code, result["verdict"]) == (4, "error")
    assert "Rank 1 died first, with AssertionError: bad label" in output
    assert 'train.py", line 17' in output


def test_a_checkpoint_survives_and_the_verdict_repeats(check, tmp_path):
    import torch

    elsewhere = tmp_path / "elsewhere" / "checkpoint.pt"
    elsewhere.parent.mkdir()
    for path in (Path("checkpoint.pt"), elsewhere):
        torch.save({"done": 1}, path)
    before = [Path("checkpoint.pt").read_bytes(), elsewhere.read_bytes()]
    resume = f"paths = ['checkpoint.pt', {str(elsewhere)!r}]\nassert [torch.load(p)['done'] for p in paths] == [1, 1]"
    script = small(before=resume + "\ndist.barrier()", each_step="rank or [torch.save({'done': 9}, p) for p in paths]")
    assert [check(script)[0], check(script)[0]] == [0, 0]
    assert [Path("checkpoint.pt").read_bytes(), elsewhere.read_bytes()] == before


@pytest.mark.slow
def test_allow_makes_a_note_and_strict_makes_a_fault(check):
    script = SCRIPTS / "classifier.py"
    code, _, result = check("--allow", "same-order-every-epoch", script, "--fault", "no-set-epoch")
    assert (code, [(f["cause"], f["severity"]) for f in result["findings"]]) == (
        0,
        [("same-order-every-epoch", "note")],
    )
    code, _, result = check("--strict", script, "--with", "scaled-rate")
    assert (code, [(f["cause"], f["severity"]) for f in result["findings"]]) == (1, [("lr-scaled", "fault")])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "given"), [("16 // dist.get_world_size()", None), ("options.each", "--each 16")])
def test_an_option_is_given_only_if_it_is_the_batch_size(check, size, given):
    parsing = "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--each', type=int, default=8)"
    source = SMALL.format(width=2, before=f"{parsing}; options = parser.parse_args()", each_step="")
    Path("train.py").write_text(source.replace("DataLoader(data, 8,", f"DataLoader(data, {size},"))
    code, printed, _ = check("train.py")
    assert code == 0 and f"reference batch 16 = 2 x 8{f', by {given}' if given else ''}." in printed, printed


@pytest.mark.slow
def test_a_hang_shows_the_line_of_each_rank(check):
    code, output, result = check(small(each_step="if rank == 1 and step == 1: dist.barrier()"))
    assert (code, result["findings"][0]["cause"], result["findings"][0]["step"]) == (1, "ranks-diverge", 2)
    assert "rank 0, after 2 steps, stands at train.py:15: model(x).square().mean().backward()" in output
    assert "rank 1, after 2 steps, stands at train.py:17: if rank == 1 and step == 1: dist.barrier()" in output


@pytest.mark.slow
def test_a_slow_rank_is_no_hang(check, monkeypatch):
    monkeypatch.setattr("instep.launch.watch.HANG_SECONDS", 2)
    assert check(small(each_step="if rank == 1 and step == 1: time.sleep(6)"))[0] == 0


@pytest.mark.slow
def test_the_trace_does_not_grow_with_a_tensor(check, instep_home):
    assert check(small(width=300_000))[0] == 0
    [trace] = instep_home.glob("runs/*/*/cases/*/steps-candidate/trace-0.jsonl")
    assert trace.stat().st_size < 4 * 2 * 2048  # steps x tensors x 2 KB


@pytest.mark.slow
def test_a_refactored_reference_is_paired_by_shape_and_a_changed_one_fails(check):
    Path("renamed.py").write_text(
        Path(small()).read_text().replace("torch.nn.Linear(4, 3)", "torch.nn.Sequential(torch.nn.Linear(4, 3))")
    )
    assert check("--reference-script", "renamed.py", "--reference-ranks", "2", "train.py")[0] == 0
    Path("changed.py").write_text(Path("renamed.py").read_text().replace("square()", "abs()"))
    code, _, result = check("--ranks", "1", "--reference-script", "changed.py", "train.py")
    assert (code, result["findings"][0]["cause"]) == (1, "loss-differs")


@pytest.mark.slow
def test_other_kernels_flip_relus_and_that_is_no_fault(check):
    kernels = ["ATEN_CPU_CAPABILITY=default", "ONEDNN_MAX_CPU_ISA=SSE41", "MKL_CBWR=COMPATIBLE"]
    options = [f"--reference-env={setting}" for setting in kernels]
    code, output, _ = check("--steps", "20", *options, SCRIPTS / "classifier.py", "--model", "deep")
    assert code == 0, output


@pytest.mark.slow
def test_a_reference_of_several_ranks(check):
    code, output, _ = check("--ranks", "4", "--reference-ranks", "2", "--steps", "8", SCRIPTS / "classifier.py")
    assert (code, "4 ranks against 2 ranks" in output) == (0, True), output


@pytest.mark.slow
def test_a_batch_that_no_device_holds_is_dealt_another_way(check):
    code, output, result = check(small(each_step="torch.empty(2**50 * (len(x) > 8))"))
    assert (code, "2 ranks against themselves" in output) == (0, True), output
    assert "against one process, which broke (Rank 0 died first" in result["checks"][0]["not_checked"][0]


@pytest.mark.slow
def test_a_script_that_asserts_what_it_has_learned_is_checked_until_then(check):
    learned = "first = model.module.bias.detach().clone()"
    code, output, _ = check(
        small(before=learned, each_step="assert step < 3 or (model.module.bias - first).norm() > 0.03")
    )
    assert (code, "Covered: 3 steps" in output) == (0, True), output


@pytest.mark.slow
def test_an_interpreter_with_nothing_but_torch(check, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    [packages] = (tmp_path / "bare").glob("lib/*/site-packages")
    needed = ["torch", "torchgen", "functorch", "typing_extensions", "sympy", "mpmath", "networkx", "filelock"]
    for name in [*needed, "jinja2", "markupsafe", "fsspec"]:
        origin = Path(importlib.util.find_spec(name).origin)
        origin = origin.parent if origin.name == "__init__.py" else origin
        (packages / origin.name).symlink_to(origin)
    nothing_else = "import importlib.util as u; assert not any(map(u.find_spec, ['numpy', 'pandas', 'rich']))"
    code, output, _ = check("--python", tmp_path / "bare/bin/python", small(before=nothing_else))
    assert code == 0, output


@pytest.mark.slow
def test_a_module(check):
    Path("package").mkdir()
    small("package/train.py", before="assert sys.argv[1:] == ['--ranks', '9']")
    code, output, _ = check("-m", "package.train", "--ranks", "9")
    assert code == 0, output


@pytest.mark.slow
def test_torchrun_in_a_shell_script_with_hydra(check):
    Path("config.yaml").write_text("width: 2\nhydra:\n  job:\n    chdir: true\n")
    body = textwrap.indent(
        SMALL.format(before="", each_step="torch.save(step, 'last.pt')", width="config.width"), "    "
    )
    head = "import hydra\n\n@hydra.main('.', 'config', None)\ndef main(config):\n    assert config.width == 5"
    Path("train.py").write_text(f"{head}{body}\nmain()\n")
    Path("train.sh").write_text('set -e\ntorchrun --nproc_per_node=2 train.py width=5 "$@"\n')
    code, output, _ = check("--", "bash", "train.sh")
    assert (code, "2 ranks against 1 process" in output) == (0, True), output
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_accelerate_launch(check):
    shutil.copy(SCRIPTS / "with_accelerate.py", "train.py")
    code, output, _ = check("--steps", "12", "--", "accelerate", "launch", "--num_processes", "{ranks}", "train.py")
    assert (code, "2 ranks against 1 process" in output) == (0, True), output


def test_the_command_imports_no_framework_and_no_prefect():
    modules = "instep.cli.check, instep.cli.github_report, instep.stepcheck.driver, instep.render.steps.result"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "tensorflow", "prefect", "pandas", "pydantic", "matplotlib", "jinja2"}.isdisjoint(loaded)
