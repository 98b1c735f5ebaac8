"""What passes between the orchestrator and the probe arrives as it was sent."""

import json
from dataclasses import asdict, replace

from instep.probe.recorder import Recorder
from instep.records.facts import Applied, Facts
from instep.records.folders import TrainingFolder
from instep.records.plan import Placed, Plan
from instep.records.reference import CandidateLoader, CandidatePass, ReferencePlan, WholeBatches
from instep.records.trace import Fact, Header


def test_a_plan_survives_its_file(tmp_path):
    plan = Plan.step_check(5).confirming().nudged()
    plan = replace(plan, controls=replace(plan.controls, whole_loaders=("a.0",), redrawn_weights={"w": 0.5}))
    plan = plan.controlling(placements=[{"w": Placed("v", [4], 0, [[0, 2]])}]).observing(strips={"v": 0})
    (tmp_path / "plan.json").write_text(json.dumps(asdict(plan)))
    assert Plan.load(str(tmp_path / "plan.json")) == plan


def test_a_reference_plan_survives_its_file():
    one = CandidatePass(True, True, [(0, 1), (1, 2)], 1, 2, 10, 4, 64, None, [0, 1], 0, 1)
    plan = ReferencePlan(
        option=("-b", 8),
        tapes=[(1, 0)],
        whole_batches=[WholeBatches(0, 3, True, 0, 1)],
        loaders=[CandidateLoader("a.0", "a", 64, True, 4, [one])],
        inputs=[[[[7]]]],
    )
    assert ReferencePlan.from_json(plan.to_json()) == plan


def test_facts_are_on_disk_as_soon_as_they_hold(tmp_path):
    recorder = Recorder(files := TrainingFolder(tmp_path))
    recorder.facts.controls = (Applied.NO_DROPOUT,)
    recorder.open(Header(0, 1, "torch", "cpu", "", {"python": "3.10"}))
    recorder.facts.inference += ((64, 0.5),)
    assert files.traces()[0].facts == Facts(controls=(Applied.NO_DROPOUT,), inference=((64, 0.5),))


def test_a_stored_list_of_layers_also_sets_its_flag(tmp_path):
    recorder = Recorder(files := TrainingFolder(tmp_path))
    recorder.open(Header(0, 1, "torch", "cpu", "", {"python": "3.10"}))
    recorder.write(Fact("batchnorm", ["norm.weight"]), Fact("instancenorm", True))
    assert files.traces()[0].facts == Facts(batchnorm=True, batchnorm_layers=("norm.weight",), instancenorm=True)


def test_what_holds_on_any_rank_holds():
    ranks = [Facts(blocked=("wandb",)), Facts(blocked=("mlflow", "wandb"), clips=True, low_precision="torch.float16")]
    assert Facts.of_any(ranks) == Facts(blocked=("wandb", "mlflow"), clips=True, low_precision="torch.float16")
