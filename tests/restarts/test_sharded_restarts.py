import pytest

from instep.gates.restarts import check_reload, check_resume


def case(words, expected, *, ranks=2, on=None, tensor=None, slow=False):
    name = f"{words} {ranks}" + f" to {on}" * bool(on)
    mark = pytest.mark.slow if slow else pytest.mark.exhaustive
    return pytest.param(words, ranks, on, expected, tensor, marks=mark, id=name.replace(" ", "-"))


@pytest.mark.parametrize(
    ("words", "ranks", "on", "expected", "tensor"),
    [
        case("fsdp2 dcp batchnorm async", "pass"),
        case("tensor dcp", "pass"),
        case("fsdp1 full original", "pass"),
        case("fsdp1 dcp last-loses-optimizer", "fail optimizer-state", tensor="up.weight", slow=True),
        case("pipeline dcp batchnorm", "pass"),
        case("pipeline ranks last-loses-model", "fail weights-not-restored", tensor="down.weight"),
        case("sent ranks", "pass"),
        case("by-hand ranks", "pass"),
        case("zero1 engine no-optimizer", "fail optimizer-state", tensor="up.weight"),
        case("zero2 engine bfloat16", "pass"),
        case("zero3 engine", "pass"),
        case("fsdp2 dcp", "pass", on=1, slow=True),
        case("fsdp1 dcp", "pass", on=3),
        case("mesh dcp", "pass", ranks=4, on=2),
        case("pipeline dcp", "pass", on=1),
        case("fsdp2 dcp last-loses-optimizer", "fail optimizer-state", ranks=1, on=2, tensor="up.weight"),
        case("fsdp2 dcp no-model no-scheduler", "fail weights-not-restored scheduler-state", on=1, tensor="up.weight"),
        case("ddp ranks", "fail restart-breaks", ranks=1, on=2),
    ],
)
def test_resume(run, words, ranks, on, expected, tensor):
    assert run(check_resume, words, "sharded.py", ranks, on=on) == expected
    assert tensor in (None, *(finding.tensor for finding in run.result.findings))


@pytest.mark.parametrize(
    ("words", "ranks", "on", "expected", "tensor"),
    [
        case("fsdp2 dcp", "pass", on=1, slow=True),
        case("fsdp2 dcp batchnorm", "pass"),
        case("fsdp2 dcp anneal", "fail predictions-differ"),
        case("fsdp2 dcp file-lost", "fail checkpoint-incomplete"),
        case("fsdp2 ranks twice", "pass", on=3),
        case("tensor ranks rank-0-saves", "fail checkpoint-incomplete", tensor="up.weight"),
        case("mesh dcp", "pass", ranks=4, on=2),
        case("fsdp1 dcp twice", "pass", on=3),
        case("fsdp1 full original", "pass"),
        case("fsdp1 ranks twice", "pass", on=1),
        case("fsdp1 ranks file-lost", "fail checkpoint-incomplete"),
        case("fsdp1 dcp only-trains", "pass"),
        case("pipeline dcp", "pass", on=1),
        case("sent ranks rank-0-saves", "fail checkpoint-incomplete", tensor="down.weight", slow=True),
        case("by-hand ranks", "pass"),
        case("by-hand ranks", "inconclusive parts-unplaced", on=1),
        case("by-hand dcp", "fail checkpoint-incomplete"),
        case("zero1 engine file-lost", "fail checkpoint-incomplete"),
        case("zero2 engine bfloat16", "pass"),
        case("zero3 engine twice", "pass", on=1),
        case("ddp dcp", "pass", on=1),
    ],
)
def test_reload(run, words, ranks, on, expected, tensor):
    assert run(check_reload, words, "sharded.py", ranks, on=on) == expected
    assert tensor in (None, *(finding.tensor for finding in run.result.findings))
