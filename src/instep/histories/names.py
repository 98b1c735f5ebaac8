"""What a metric's name says about it."""

import math
import re
from collections.abc import Iterable
from typing import Literal

_LOWER = {"loss", "losses", "error", "err", "mse", "mae", "rmse", "mape", "msle", "nll", "perplexity", "ppl", "wer"}
_LOWER |= {"cer", "fid", "crossentropy", "bpc", "bpb", "latency", "time", "runtime", "seconds", "memory", "mem"}
_HIGHER = {"accuracy", "acc", "auc", "auroc", "ap", "map", "f1", "precision", "recall", "iou", "miou", "dice", "bleu"}
_HIGHER |= {"rouge", "rouge1", "rouge2", "rougel", "rougelsum", "top1", "top5", "acc1", "acc5", "psnr", "ssim", "r2"}
_HIGHER |= {"reward", "throughput", "mfu", "tflops", "sensitivity", "specificity", "ndcg", "mrr", "speed"}
_RATES = {"ips", "fps", "sps", "tps", "wps", "qps"}
_MACHINE = {"time", "times", "timestamp", "runtime", "seconds", "secs", "sec", "ms", "duration", "elapsed", "took"}
_MACHINE |= {"latency", "eta", "throughput", "speed", "memory", "mem", "mfu", "tflops", "flos", "flops", "bytes"}
_MACHINE |= {"walltime", "timing", "timer", "gpu", "cpu", "vram", "utilization", "system", "perf"}
_RESULTS = (_LOWER | _HIGHER) - _MACHINE
_COUNTERS = {"epoch", "step", "global_step", "train/epoch", "train/global_step", "trainer/global_step", "hp_metric"}
_EVALUATION = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}


def _words(metric: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", metric)
    return set(re.findall(r"[a-z0-9]+", spaced.lower()))


def _is_rate(metric: str) -> bool:
    per_second = re.search(r"(per[_ -]?|/)s(ec|econd)?($|[^a-z0-9])", metric.lower())
    return bool(per_second or _words(metric) & _RATES)


def better_way(metric: str) -> Literal["higher", "lower"] | None:
    """None where the name doesn't say, or says both."""
    if _is_rate(metric):
        return "higher"
    words = _words(metric)
    if words & {"scale", "weight", "neg", "negative"}:  # a loss scale is no loss
        return None
    lower, higher = bool(words & _LOWER), bool(words & _HIGHER)
    return None if lower == higher else "lower" if lower else "higher"


def measures_machine(metric: str) -> bool:
    """Timings and memory, which differ between two healthy runs."""
    words = _words(metric)
    return _is_rate(metric) or bool(words & _MACHINE and not words & _RESULTS)


def is_evaluation(metric: str) -> bool:
    return bool(_words(metric) & _EVALUATION)


def is_setting(metric: str) -> bool:
    """Learning rates and counters, which are neither good nor bad, and which scale with the ranks on purpose."""
    words = _words(metric)
    return bool(words & {"lr", "lrate", "seen"} or {"learning", "rate"} <= words or metric in _COUNTERS)


def contradiction(metric: str, values: Iterable[float]) -> str:
    """How a curve belies a name that says "higher is better", as MLPerf's eval_accuracy does when it holds a loss."""
    finite = [value for value in values if math.isfinite(value)]
    if better_way(metric) != "higher" or measures_machine(metric) or not finite:
        return ""
    if finite[-1] < finite[0] - 0.1 * abs(finite[0]):
        return f"it falls from {finite[0]:.3g} to {finite[-1]:.3g}, as a loss would"
    if min(finite) < 0 and _words(metric) & {"acc", "accuracy"}:
        return f"it is as low as {min(finite):.3g}, which no accuracy is"
    return ""
