"""Calibration and novelty on pictures that they were not fitted on, and dropout beside its alternatives.

The held-out pictures are cut into five parts, and each is judged by a calibration made from the other four.
"""

import zlib
from pathlib import Path
from typing import NamedTuple, TextIO, get_args

import click
import numpy as np
from matplotlib.figure import Figure

from alexserve.catalog import find_models
from alexserve.engine.graph import Floats
from alexserve.engine.loading import LoadedModel
from alexserve.engine.probabilities import doubt_in, mean_of_crops
from alexserve.engine.questions import Predict, Seen
from alexserve.engine.trust import UNFAMILIAR_ABOVE, Trust, embedding
from alexserve.evaluation.scores import score
from alexserve.evaluation.survey import judge
from alexserve.export.calibrating import calibrate
from alexserve.export.held_out import Outputs
from alexserve.model.decoding import Decoder
from alexserve.model.folders import find_held_out, find_pictures
from alexserve.model.options import COVERAGE, SAMPLES, CropCount

PARTS = 5


class Pictures(NamedTuple):
    features: Floats
    logits: Floats

    @classmethod
    def through(cls, model: LoadedModel, paths: list[Path]) -> "Pictures":
        features = [model.runner.features(Decoder().decode(path), 10) for path in paths]
        return cls(np.array(features), model.runner.logits(np.array(features))[:, 0])


def auroc(ordinary: np.ndarray, suspect: np.ndarray) -> float:
    return float(np.sign(suspect[:, None] - ordinary).mean() / 2 + 0.5)


def signals(question: Predict, features: Floats, logits: Floats, known: Floats) -> dict[str, float]:
    """Every candidate for telling that something is wrong. Higher is more suspect."""
    result = question.result(Seen(None, (0, 0, 0, 0), features), logits)
    doubt = doubt_in(mean_of_crops(question.model.runner.logits(features[None], SAMPLES, [0])[0, 1:]))
    point, evidence = embedding(features), logits.mean(axis=0)
    spread = np.cov(known.T)
    offset = point - known.mean(axis=0)
    return {
        "top probability": -result.predictions[0].probability,
        "dropout entropy": doubt.entropy,
        "dropout mutual information": doubt.mutual_information,
        "dropout variation ratio": doubt.variation_ratio,
        "top logit above the mean": evidence.mean() - evidence.max(),
        "Mahalanobis distance": offset
        @ np.linalg.solve(spread + 0.05 * spread.diagonal().mean() * np.eye(len(spread)), offset),
        "distance to the 5 nearest": -np.sort(known @ point)[-5:].mean(),
        "`novelty`": result.novelty or 0,
    }


def cross_validate(
    model: LoadedModel, crops: CropCount, own: Pictures, classes: np.ndarray, parts: np.ndarray, others: Pictures
) -> None:
    embeddings = {count: np.array([embedding(rows[:count]) for rows in own.features]) for count in get_args(CropCount)}
    verdicts, own_signals, other_signals = [], [], []
    for part in range(PARTS):
        rest = parts != part
        outputs = Outputs(
            model.runner.precision, own.logits[rest], {count: each[rest] for count, each in embeddings.items()}
        )
        calibration = calibrate([outputs], classes[rest])
        assert calibration
        model.trust = {fit.crops: Trust(calibration, fit) for fit in calibration.fits}
        question, known = Predict(model, crops, coverage=COVERAGE), embeddings[10][rest]
        for row in np.flatnonzero(~rest):
            features, logits, truth = own.features[row, :crops], own.logits[row, :crops], int(classes[row])
            result = question.result(Seen(None, (0, 0, 0, 0), features), logits)
            verdicts.append(judge(result, Path(), truth, model.manifest.labels[truth]))
            own_signals.append(signals(question, features, logits, known))
        other_signals += [signals(question, f[:crops], z[:crops], known) for f, z in zip(*others, strict=True)]

    flagged = np.mean([each["`novelty`"] > UNFAMILIAR_ABOVE for each in other_signals])
    print(
        f"\ncrops={crops}:",
        *(f"{name} {value:.3f}" for name, value in score(verdicts)),
        f"others flagged {flagged:.3f}",
    )
    print("| signal | AUROC for mistakes | for unfamiliar pictures |\n| --- | --- | --- |")
    right = np.array([verdict.right for verdict in verdicts])
    for name in own_signals[0]:
        ours, theirs = (np.array([each[name] for each in group]) for group in (own_signals, other_signals))
        print(f"| {name} | {auroc(ours[right], ours[~right]):.3f} | {auroc(ours, theirs):.3f} |")


def plot_samples(model: LoadedModel, own: Pictures, classes: np.ndarray, path: Path, repeats: int = 20) -> None:
    counts = 2 ** np.arange(8)
    right = np.zeros((repeats, len(counts)))
    for row, (features, truth) in enumerate(zip(own.features[:, :1], classes, strict=True)):
        samples = mean_of_crops(model.runner.logits(features[None], repeats * counts[-1], [row])[0, 1:])
        running_sums = samples.reshape(repeats, counts[-1], -1).cumsum(axis=1)
        right += running_sums[:, counts - 1].argmax(axis=-1) == truth
    accuracy, ordinary = 100 * right / len(classes), 100 * (own.logits[:, 0].argmax(axis=1) == classes).mean()
    print(
        f"\nscaled weights {ordinary:.2f}%, k samples",
        dict(zip(counts.tolist(), accuracy.mean(axis=0).round(2).tolist(), strict=True)),
    )
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(counts, accuracy.mean(axis=0), accuracy.std(axis=0), marker="o", label="mean of k dropout samples")
    axes.axhline(ordinary, color="grey", linestyle="--", label="ordinary answer (scaled weights)")
    axes.set(xscale="log", xlabel="k", ylabel="top-1, %")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("model_name", metavar="MODEL")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("unfamiliar", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--groups",
    type=click.File(),
    help='Lines of "FILE-NAME GROUP". A group, such as a photographer, stays in one part.',
)
@click.option("--plot", type=click.Path(path_type=Path), help="Draw accuracy against the number of samples here.")
def main(model_name: str, data: Path, unfamiliar: Path, groups: TextIO | None, plot: Path | None) -> None:
    [(name, folder)] = find_models([model_name]).items()
    model, examples = LoadedModel(name, folder, "cpu", "auto"), find_held_out(data)
    group_of = dict(line.split(maxsplit=1) for line in groups or [])
    parts = np.array([zlib.crc32(group_of.get(path.name, path.name).encode()) % PARTS for path, _ in examples])
    classes = np.array([model.manifest.labels.index(label) for _, label in examples])
    own = Pictures.through(model, [path for path, _ in examples])
    others = Pictures.through(model, list(find_pictures(unfamiliar)))
    for crops in get_args(CropCount):
        cross_validate(model, crops, own, classes, parts, others)
    if plot:
        plot_samples(model, own, classes, plot)


if __name__ == "__main__":
    main()
