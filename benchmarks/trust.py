"""Calibration and novelty on images that they were not fitted on, and dropout beside its alternatives.

The held-out images are split into five folds. Each is scored with a calibration fitted on the other four.
"""

import zlib
from itertools import compress
from pathlib import Path
from typing import TextIO, get_args

import click
import numpy as np
from matplotlib.figure import Figure

from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from alexserve.datasets.reader import find_held_out
from alexserve.engine.backends.interface import Floats, ModelOutput, Passes
from alexserve.engine.calibrator import UNFAMILIAR_ABOVE, Calibrator, embedding
from alexserve.engine.loading import LoadedModel
from alexserve.engine.probabilities import mean_of_crops, uncertainty_metrics
from alexserve.engine.results import Result
from alexserve.engine.tasks import ImageOutput, Predict
from alexserve.evaluation.evaluator import sample_result
from alexserve.evaluation.scores import score
from alexserve.export.calibration import calibrate
from alexserve.export.held_out import OTHER_CLASS, DatasetOutputs, with_non_photos
from alexserve.images.decoding import Decoder
from alexserve.images.preprocessing import Pixels
from alexserve.options import DEFAULTS, CropCount, PredictOptions, UncertaintyOptions

FOLDS = 5


def images_in(folder: Path) -> list[Pixels]:
    return [Decoder().decode(path).pixels for path in find_images(folder)]


def run_model(model: LoadedModel, images: list[Pixels], passes: Passes) -> list[ModelOutput]:
    return [model.backend.run([image], passes, [seed])[0] for seed, image in enumerate(images)]


def auroc(negatives: np.ndarray, positives: np.ndarray) -> float:
    return float(np.sign(positives[:, None] - negatives).mean() / 2 + 0.5)


def result(task: Predict, output: ModelOutput) -> Result:
    return task.answer(ImageOutput(None, (0, 0, 0, 0), *output, task.model.backend.grey_image()))


def signals(task: Predict, output: ModelOutput, known: Floats) -> dict[str, float]:
    """Candidate scores for detecting mistakes and unfamiliar images. Higher means more suspicious."""
    answer, logits = result(task, output), output.logits[:, : task.passes.crops]
    metrics = uncertainty_metrics(mean_of_crops(logits[1:]))
    point, mean_logits = embedding(output.pooled_features[: task.passes.crops]), logits[0].mean(axis=0)
    covariance = np.cov(known.T)
    offset = point - known.mean(axis=0)
    return {
        "top probability": -answer.predictions[0].probability,
        "dropout entropy": metrics.entropy,
        "dropout mutual information": metrics.mutual_information,
        "dropout variation ratio": metrics.variation_ratio,
        "top logit above the mean": mean_logits.mean() - mean_logits.max(),
        "Mahalanobis distance": offset
        @ np.linalg.solve(covariance + 0.05 * covariance.diagonal().mean() * np.eye(len(covariance)), offset),
        "distance to the 5 nearest": -np.sort(known @ point)[-5:].mean(),
        "`novelty`": answer.novelty or 0,
    }


def cross_validate(
    model: LoadedModel,
    crops: CropCount,
    held_out_outputs: list[ModelOutput],
    classes: np.ndarray,
    folds: np.ndarray,
    others: dict[str, list[ModelOutput]],
    probe_outputs: list[ModelOutput],
) -> None:
    """`others` are only scored. `probe_outputs` are from `--other`, and are used to fit the probe."""
    samples, own_signals = [], []
    other_signals: dict[str, list[dict[str, float]]] = {name: [] for name in others}
    for fold in range(FOLDS):
        rest = folds != fold
        outputs = DatasetOutputs.of(model.precision, [*compress(held_out_outputs, rest), *probe_outputs])
        calibration = calibrate([outputs], np.array([*classes[rest], *[OTHER_CLASS] * len(probe_outputs)]))
        assert calibration
        model.calibrators = {fit.crops: Calibrator(calibration, fit) for fit in calibration.fits}
        task, known = (
            Predict(model, PredictOptions(crops=crops, coverage=DEFAULTS.coverage)),
            calibration.embeddings.astype(np.float32),
        )
        for output, truth in zip(compress(held_out_outputs, ~rest), classes[~rest].tolist(), strict=True):
            samples.append(sample_result(result(task, output), Path(), truth, model.labels[truth]))
            own_signals.append(signals(task, output, known))
        for name, group in others.items():
            other_signals[name] += [signals(task, output, known) for output in group]

    print(f"\ncrops={crops}:", *(f"{name} {value:.3f}" for name, value in score(samples)))
    covered = [(sample.truth, sample.covered) for sample in samples]
    print("coverage by class", *(f"{np.mean([c for t, c in covered if t == k]):.3f}" for k in np.unique(classes)))
    print("| signal | mistakes", *others, sep=" | ")
    right = np.array([sample.right for sample in samples])
    for signal in own_signals[0]:
        ours, *theirs = (np.array([each[signal] for each in group]) for group in (own_signals, *other_signals.values()))
        aurocs = [auroc(ours[right], ours[~right]), *(auroc(ours, group) for group in theirs)]
        print(f"| AUROC of {signal}", *(f"{each:.3f}" for each in aurocs), sep=" | ")
        if signal == "`novelty`":
            print("| unfamiliar |", *(f"{np.mean(group > UNFAMILIAR_ABOVE):.1%}" for group in theirs), sep=" | ")


def plot_samples(model: LoadedModel, images: list[Pixels], classes: np.ndarray, path: Path, repeats: int = 20) -> None:
    counts = 2 ** np.arange(8)
    right, ordinary = np.zeros((repeats, len(counts))), 0
    for (logits, _), truth in zip(run_model(model, images, Passes(1, repeats * counts[-1])), classes, strict=True):
        running_sums = mean_of_crops(logits[1:]).reshape(repeats, counts[-1], -1).cumsum(axis=1)
        right += running_sums[:, counts - 1].argmax(axis=-1) == truth
        ordinary += 100 * (logits[0].argmax() == truth) / len(classes)
    accuracy = 100 * right / len(classes)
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
@click.argument("unfamiliar", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--groups",
    type=click.File(),
    help='Lines of "FILE-NAME GROUP". A group, such as a photographer, stays in one fold.',
)
@click.option("--other", type=click.Path(exists=True, path_type=Path), help="Calibrate with these, as export does.")
@click.option("--plot", type=click.Path(path_type=Path), help="Draw accuracy against the number of samples here.")
def main(
    model_name: str, data: Path, unfamiliar: list[Path], groups: TextIO | None, other: Path | None, plot: Path | None
) -> None:
    [(name, folder)] = find_models([model_name]).items()
    model, examples = LoadedModel(name, folder, "cpu", "auto"), find_held_out(data)
    group_of = dict(line.split(maxsplit=1) for line in groups or [])
    folds = np.array([zlib.crc32(group_of.get(path.name, path.name).encode()) % FOLDS for path, _ in examples])
    classes = np.array([model.labels.index(label) for _, label in examples])
    images = [Decoder().decode(path).pixels for path, _ in examples]
    sampled = Passes(10, UncertaintyOptions().samples)
    held_out_outputs = run_model(model, images, sampled)
    others = {path.name: run_model(model, images_in(path), sampled) for path in unfamiliar}
    probe_outputs = run_model(model, with_non_photos(images_in(other)) if other else [], Passes(10))
    for crops in get_args(CropCount):
        cross_validate(model, crops, held_out_outputs, classes, folds, others, probe_outputs)
    if plot:
        plot_samples(model, images, classes, plot)


if __name__ == "__main__":
    main()
