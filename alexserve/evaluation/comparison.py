"""Two models on the same images."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Final

from pydantic import BaseModel

from alexserve.console import path_text
from alexserve.errors import UnusableData
from alexserve.evaluation.evaluator import Evaluation, SampleResult
from alexserve.evaluation.scores import Mistake, mistakes
from alexserve.options import CropCount, Precision

_Z_95: Final = NormalDist().inv_cdf(0.975)

_Pair = tuple[SampleResult, SampleResult]


class Difference(BaseModel):
    images: int
    model_top1: float
    top1: float
    """That of `--against`."""
    difference: float
    """Positive if `--model` is the better one."""
    interval: tuple[float, float]
    """A 95% confidence interval for the difference."""


class Comparison(Difference):
    """The model given as `--against`, and how the two differ on the images whose class they both know."""

    model: str
    model_folder: str
    version: str
    precision: Precision
    trained_on: int | None
    unseen: Difference | None
    """For the images that neither was trained on. None if that is all of them, or none."""
    only_model_wrong: list[Mistake]
    only_against_wrong: list[Mistake]


def compare(ours: Evaluation, theirs: Evaluation, crops: CropCount) -> Comparison:
    by_path = {each.path: each for each in theirs.samples[crops]}
    if not (pairs := [(each, by_path[each.path]) for each in ours.samples[crops] if each.path in by_path]):
        raise UnusableData(f"no class in {ours.data.contents.source} is known to both models")
    trained_on = (ours.trained_on or set()) | (theirs.trained_on or set())
    unseen = [pair for pair in pairs if pair[0].path not in trained_on]
    return Comparison(
        **vars(_difference(pairs)),
        model=path_text(theirs.model.name),
        model_folder=path_text(theirs.model.folder.resolve()),
        version=theirs.model.version,
        precision=theirs.model.precision,
        trained_on=None if theirs.trained_on is None else len(theirs.trained_on),
        unseen=_difference(unseen) if 0 < len(unseen) < len(pairs) else None,
        only_model_wrong=mistakes(ours, (our for our, their in pairs if their.right)),
        only_against_wrong=mistakes(theirs, (their for our, their in pairs if our.right)),
    )


def _difference(pairs: Sequence[_Pair]) -> Difference:
    wins = sum(our.right and not their.right for our, their in pairs)
    losses = sum(their.right and not our.right for our, their in pairs)
    return Difference(
        images=len(pairs),
        model_top1=fmean(our.right for our, _ in pairs),
        top1=fmean(their.right for _, their in pairs),
        difference=(wins - losses) / len(pairs),
        interval=paired_interval(wins, losses, len(pairs)),
    )


def paired_interval(wins: int, losses: int, images: int) -> tuple[float, float]:
    """Wald's interval for paired proportions, after adding one win and one loss (Bonett and Price's adjustment).

    The adjustment keeps it honest when the models rarely disagree.
    """
    won, lost = (wins + 1) / (images + 2), (losses + 1) / (images + 2)
    margin = _Z_95 * math.sqrt((won + lost - (won - lost) ** 2) / (images + 2))
    return max(-1, won - lost - margin), min(1, won - lost + margin)
