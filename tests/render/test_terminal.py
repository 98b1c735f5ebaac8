import io
import sys

from instep.records.results import CheckResult, Figure, Finding, Result, Verdict
from instep.render.terminal import as_text, show


def test_a_failure_reads_as_a_headline_then_its_explanation():
    note = Finding(cause="batchnorm-per-rank", stage="buffer", severity="note", message="BatchNorm is per rank.")
    fault = Finding(
        cause="gradients-not-synced",
        stage="gradient",
        step=0,
        message="The ranks step with different gradients in 6 of 6 tensors.\nFirst: encoder.0.weight, gap 6e-1.",
        hint="Call model(x), not model.module(x).",
    )
    check = CheckResult(
        check="steps",
        verdict=Verdict.FAIL,
        summary="train.py: 2 ranks against 1 process",
        findings=[note, fault],
        details=["Matched until then: initial weights, samples, loss."],
    )
    assert as_text(Result(checks=[check])).splitlines() == [
        "FAIL  train.py: 2 ranks against 1 process",
        "Step 0, gradient: the ranks step with different gradients in 6 of 6 tensors (gradients-not-synced).",
        "  First: encoder.0.weight, gap 6e-1.",
        "  Call model(x), not model.module(x).",
        "Note, buffer: BatchNorm is per rank (batchnorm-per-rank).",
        "Matched until then: initial weights, samples, loss.",
    ]


def test_several_checks_are_named_and_summed_up():
    figures = [Figure("val_accuracy", "0.97", ">= 0.9", Verdict.PASS)]
    checks = [
        CheckResult(case="a", check="accuracy", verdict=Verdict.PASS, summary="within limits", figures=figures),
        CheckResult(case="b", check="speed", verdict=Verdict.ERROR, summary="crashed", log="Traceback\nOops\n"),
    ]
    assert as_text(Result(checks=checks)).splitlines() == [
        "PASS  a, accuracy: within limits",
        "                observed  limit",
        "  val_accuracy  0.97      >= 0.9  pass",
        "",
        "ERROR  b, speed: crashed",
        "  | Traceback",
        "  | Oops",
        "",
        "ERROR  2 checks: 1 broke, 1 passed",
    ]


def test_users_text_can_neither_drive_the_terminal_nor_break_its_encoding(monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", screen)
    show(Result(checks=[CheckResult(check="steps", verdict=Verdict.PASS, summary="\x1b[2J\x1b[31mé\udcff")]))
    assert screen.buffer.getvalue() == b"PASS  \\x1b[2J\\xe9\\udcff\n"
