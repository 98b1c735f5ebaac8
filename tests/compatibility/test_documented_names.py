"""Every name that the manual of instep 0.1.0 shows still exists."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import yaml

import instep.deployments
from instep.cli import main
from instep.suite.load import load_suite, ready_suites

NAMES = {
    "instep:InputError": "",
    "instep:read_history": "path pattern",
    "instep:report": "observer",
    "instep:report_scope": "",
    "instep:get_current_reporter": "",
    "instep:Reporter.scope": "",
    "instep:Reporter.report": "observer",
    "instep:Reporter.add_observer": "",
    "instep:Reporter.add_observers": "",
    "instep:Evaluator": "batches target converter device",
    "instep:Evaluator.evaluate": "",
    "instep:assert_in_step": "script args ranks steps strict allow cpu reference env cwd timeout",
    "instep:assert_histories_close": "actual expected metrics from_step atol rtol",
    "instep:assert_on_all_ranks": "condition message",
    "instep.metrics:convert_to_numpy": "",
    "instep.metrics:convert_to_tensor": "",
    "instep.metrics:gather": "group",
    "instep.metrics:sync": "op group",
    "instep.metrics:numpy_metric": "op group",
    "instep.metrics:tensor_metric": "op group",
    "instep.flows.validate:validate": "suite cases",
}
COMMANDS = {
    "demo": "",
    "check": "--ranks --steps --cpu --strict --allow --json --python --seed --timeout -m "
    "--reference-ranks --reference-script --reference-args --reference-python --reference-env",
    "run": "--case --json --junit --html --list",
    "init": "--output -o -m",
    "compare": "--metric --rtol --atol --margin --better --from-step --from-epoch --pattern --run --baseline-run "
    "--json",
    "show": "--csv --pattern --run",
    "baseline accept": "--output --case",
    "baseline export": "--throughput --inference --curves --case",
    "trend": "--case --metric --last --min-change --html --json",
    "up": "--port --pool",
    "doctor": "--ranks --cpu --python --framework",
}
EVERY_KEY = """
name: nightly
require_gpus: false
schedule: {cron: "0 2 * * *", timezone: Europe/Berlin}
notify: slack-webhook/team
keep: {runs: 3}
x-shared: &shared {timeout: 600, max_steps: 100}
cases:
  - <<: *shared
    name: every-check
    script: train.py
    args: [--epochs, 3]
    ranks: 2
    python: python3
    cwd: .
    env: {OMP_NUM_THREADS: 1}
    secrets: {HF_TOKEN: hf-token}
    trackers: true
    seeds: 3
    allow: [padded-samples]
    expect_failure: {reason: It clips early., causes: [clipped-per-rank]}
    history: {path: log.txt, pattern: 'loss (?P<loss>\\S+)'}
    baseline: {path: golden.txt, pattern: 'loss (?P<loss>\\S+)'}
    matrix: {--lr: [0.1, 0.2]}
    reference: {script: old.py, args: [], ranks: 2, python: python3, cwd: ., env: {A: b}, match_batch: false}
    checks:
      steps: {steps: 8, strict: true, args: [--small]}
      parity: {loss: {atol: 1e-4, rtol: 1e-4, from_step: 1, against: reference}, all: {atol: 1, from_epoch: 1}}
      accuracy:
        val_accuracy: {min: 0.9, max: 1, margin: 0.02, spread: 2, better: higher, against: baseline}
        loss: {margin: 0.1, from_epoch: 1}
      speed: {max_slowdown: 0.1, max_extra_seconds_per_epoch: 1, min_efficiency: 0.7, min_throughput: 1,
              min_inference_throughput: 1, max_memory: 2 GiB, margin: 0.1, inference_margin: 0.1, memory_margin: 0.1,
              warmup: 2, max_repeats: 3, budget: 60}
      resume: {args: [--resume, "{checkpoint}"], after: 2}
      reload: {}
      files: {log.csv: {count: 1, same: true, atol: 1e-4, rtol: 1e-4, ignore: time}}
      output: {lines: Epoch, chief_only: true, same: true, atol: 1e-4, rtol: 1e-4, ignore: time}
      all_ranks: {loss: {min: 0, max: 9, same: true}}
  - {module: package.train, reference: none, checks: {accuracy: {loss: {max: 1}}}}
  - {command: bash train.sh, checks: [steps], expect_failure: It is known.}
"""
ENGINES = [
    "{kind: local, cpu: true}",
    "{kind: slurm, partition: gpu, account: team, qos: high, nodes: 2, gpus_per_node: 4, gpu_type: a100, time: 60, "
    "cpus_per_rank: 4, queue_timeout: 60, setup: [module load cuda], sbatch: [--exclusive], srun: [--mpi=none], "
    "python: python3, cpu: false}",
]


@pytest.mark.parametrize("name", NAMES)
def test_python_names_take_their_arguments(name):
    found = pkgutil.resolve_name(name)
    assert callable(found)
    assert not NAMES[name] or set(NAMES[name].split()) <= set(inspect.signature(found).parameters)


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_take_their_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert set(COMMANDS[command].split()) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("engine", ENGINES)
def test_suites_take_their_keys(tmp_path, engine):
    (tmp_path / "suite.yaml").write_text(f"engine: {engine}{EVERY_KEY}")
    cases = load_suite(tmp_path).cases
    assert [len(case.checks.names) for case in cases] == [9, 9, 1, 1]


def test_the_ready_suites_and_the_deployments_keep_their_names():
    assert {"demo", "keras", "pytorch"} <= set(ready_suites())
    deployments = yaml.safe_load(Path(instep.deployments.__file__).with_name("prefect.yaml").read_text())
    flows = {entry["name"]: pkgutil.resolve_name(entry["entrypoint"]).name for entry in deployments["deployments"]}
    assert flows == {"nightly": "validate", "on-demand": "validate"}
