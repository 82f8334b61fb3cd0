"""The claims of the AlexNet and dropout papers, tried on the 2012 network and recipe at an eighth of the width.

Each variant changes one thing, and is trained with three seeds. Finished runs are kept in OUT, and not repeated.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
import numpy as np
from matplotlib.figure import Figure

from alexserve.datasets.decoded import Dataset
from alexserve.datasets.splitting import split_for_training
from alexserve.export.held_out import evenly_spaced
from alexserve.images.preprocessing import CROPS
from alexserve.model.architecture import PRESETS
from alexserve.model.training.config import RunConfig
from alexserve.model.training.data import TrainingData, prepare
from alexserve.model.training.distributed import DistributedContext, init_distributed
from alexserve.model.training.recipe import Recipe
from alexserve.model.training.trainer import Trainer

SEEDS: Final = (0, 1, 2)
TRAINING_IMAGES: Final = 800  # few enough to overfit, which most of the claims are about
TARGET_ERROR: Final = 40
NARROW: Final = Path(__file__).with_name("narrow.toml")
GENTLE_START: Final = {"start": {"weights": "he", "pixels": "standardise"}}  # the paper's initialisation saturates tanh
VARIANTS: Final[dict[str, dict[str, Any]]] = {
    "whole recipe": {},
    "tanh": {"network": {"activation": "tanh"}},
    "gentle start": GENTLE_START,
    "gentle start, tanh": {"network": {"activation": "tanh"}, **GENTLE_START},
    "no dropout": {"network": {"dropout": 0}},
    "no normalisation": {"network": {"normalisation": "none"}},
    "no overlap": {"network": {"overlapping_pooling": False}},
    "no crops or mirrors": {"augmentation": {"crops": "centre", "mirrors": False}},
    "no PCA colour": {"augmentation": {"pca_colour": 0}},
}


class Runs(NamedTuple):
    """Each field has a row for each seed. Errors are in per cent."""

    training_curve: np.ndarray
    """Measured during training: on augmented crops, with dropout."""
    held_out_curve: np.ndarray
    training_error: np.ndarray
    """Measured after training, in the same way as the held-out error."""
    probabilities: np.ndarray
    """[seeds, crops, held-out images, classes]"""


def train_once(
    recipe: Recipe, seed: int, data: TrainingData, context: DistributedContext, file: Path
) -> list[np.ndarray]:
    if not file.exists():
        config = RunConfig(architecture=recipe.network.applied_to(PRESETS["paper"]), recipe=recipe, seed=seed)
        trainer = Trainer(config, data, context)
        epochs = [trainer.train_epoch() for _ in range(trainer.epochs)]
        np.savez(
            file,
            [100 * (1 - epoch.training_top1) for epoch in epochs],
            [100 * (1 - epoch.held_out_top1) for epoch in epochs],
            error(trainer.logits(data.share).numpy(), data, data.share),
            [trainer.logits(data.held_out, crop).softmax(1).numpy() for crop in CROPS],
        )
        logging.info("Wrote %s", file)
    with np.load(file) as stored:
        return list(stored.values())


def error(scores: np.ndarray, data: TrainingData, dataset: Dataset) -> np.ndarray:
    return 100 * (scores.argmax(-1) != data.classes_of(dataset)).mean(-1)


def epochs_to_target(runs: Runs) -> str:
    reached = runs.training_curve <= TARGET_ERROR
    return ", ".join(str(row.argmax() + 1) if row.any() else "never" for row in reached)


def spread(values: np.ndarray) -> str:
    return f"{values.mean():.1f} ± {values.std(ddof=1):.1f}"


def report(results: dict[str, Runs], held_out_error: Callable[[np.ndarray], np.ndarray]) -> None:
    print(f"| variant | epochs to {TARGET_ERROR}% | training | centre crop | gap | ten crops | ensemble, ten crops |")
    print("| --- " * 7 + "|")
    for name, runs in results.items():
        centre, ten = held_out_error(runs.probabilities[:, 0]), held_out_error(runs.probabilities.mean(1))
        figures = map(spread, [runs.training_error, centre, centre - runs.training_error, ten])
        ensemble = held_out_error(runs.probabilities.mean((0, 1)))
        print(f"| {name} | {epochs_to_target(runs)} | {' | '.join(figures)} | {ensemble:.1f} |")


def plot(results: dict[str, Runs], file: Path) -> None:
    pairs = [("gentle start", "gentle start, tanh"), *(("whole recipe", name) for name in results if name[:3] == "no ")]
    figure = Figure((10, 5.5), layout="constrained")
    for axes, pair in zip(figure.subplots(2, 3, sharex=True, sharey=True).flat, pairs, strict=True):
        for label, colour in zip(pair, ["tab:gray", "tab:red"], strict=True):
            each = results[label]
            epochs = 1 + np.arange(each.training_curve.shape[1])
            axes.plot(epochs, each.held_out_curve.mean(0), color=colour, label=label)
            axes.plot(epochs, each.training_curve.mean(0), color=colour, linestyle="--")
        axes.legend()
        axes.grid(alpha=0.3)
    figure.supxlabel("epoch")
    figure.supylabel("error, %: held out (solid), training (dashed)")
    figure.savefig(file, dpi=90)


@click.command(help=__doc__)
@click.argument("images", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
def main(images: Path, out: Path) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    out.mkdir(parents=True, exist_ok=True)
    narrow, results = Recipe.built_in("paper").overlaid(NARROW, None), {}
    with init_distributed() as context:
        training, held_out = split_for_training(images, seed=0)
        data = prepare(evenly_spaced(training, TRAINING_IMAGES), held_out, context, out)
        for name, changes in VARIANTS.items():
            runs = [
                train_once(narrow.changed(changes), seed, data, context, out / f"{name} {seed}.npz") for seed in SEEDS
            ]
            results[name] = Runs(*map(np.array, zip(*runs, strict=True)))
    report(results, lambda scores: error(scores, data, data.held_out))
    plot(results, out / "claims.png")


if __name__ == "__main__":
    main()
