"""Words for evidence about logged figures."""

from instep.render.steps.phrases import Words
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.rules.metrics import FigureDiffers, ReducedWrongly, RunningFigure

_REDUCE = "Sum its numerator and denominator over the ranks, or gather the predictions. In Lightning: sync_dist=True."


def words(found: Evidence) -> Words | None:
    if not isinstance(found, FigureDiffers):
        return None
    gap = found.gap
    lines = [f"{found.metric} is logged as {gap.entry.value:.6g}, and by the reference as {gap.expected:.6g}."]
    if gap.shaken:
        lines = [f"Once some predictions are made right, {lines[0]}"]
    if isinstance(found, ReducedWrongly):
        ours, theirs = gap.samples
        lines += [f"The ranks evaluate {ours} samples, and the reference {theirs}."] * (gap.sharded and ours != theirs)
        hint = "Weight each rank's figure by its samples, and leave the sampler's padding out. instep.Evaluator does."
    else:
        alone = gap.equals_rank_0s_shard
        lines.append("It is the figure of rank 0's shard alone." if alone else "It covers one rank's samples.")
        usual = "That is usual for a running training loss; reduce it if you compare runs by it."
        hint = usual if isinstance(found, RunningFigure) else _REDUCE
    if found.likewise:
        lines.append(f"Likewise: {', '.join(found.likewise[:10])}.")
    return Words("\n".join(lines), hint)
