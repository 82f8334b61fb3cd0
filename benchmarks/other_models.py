"""A model that was exported from timm, against timm's own pipeline. And what its default precision costs.

LABELLED holds photos whose names start with their class index, as in 007_cock.jpg. Leave out those that the model was
calibrated on. Everything uses the centre crop.
"""

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import timm
import torch
from PIL import Image

from alexserve.datasets.folders import find_images
from alexserve.engine.backends.interface import Floats, Passes
from alexserve.engine.loading import LoadedModel
from alexserve.engine.probabilities import mean_of_crops
from alexserve.images.decoding import Decoder
from alexserve.manifest import read_manifest

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def probabilities(model: LoadedModel, paths: Sequence[Path]) -> Floats:
    images = (Decoder().decode(path, model.backend.preprocessing).pixels for path in paths)
    return np.array([mean_of_crops(model.backend.run([image], Passes(1))[0].logits[0]) for image in images])


@torch.no_grad()
def in_timm(name: str, paths: Sequence[Path]) -> Floats:
    network = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return np.array([network(transform(Image.open(path).convert("RGB"))[None]).softmax(1)[0].numpy() for path in paths])


def total_variation(one: Floats, other: Floats) -> str:
    distances = np.abs(one - other).sum(axis=1) / 2
    return f"total variation {distances.mean():.4f} on average, median {np.median(distances):.4f}"


@click.command(help=__doc__)
@click.argument("folder", type=FOLDER)
@click.argument("photos", type=FOLDER)
@click.argument("labelled", type=FOLDER)
def main(folder: Path, photos: Path, labelled: Path) -> None:
    exact, default = (LoadedModel(folder.name, folder, "cpu", precision) for precision in ("fp32", "auto"))
    name, paths = str(read_manifest(folder).provenance["source"]).removeprefix("timm:"), list(find_images(photos))
    print(f"{len(paths)} photos, fp32 from timm: {total_variation(probabilities(exact, paths), in_timm(name, paths))}")

    paths = list(find_images(labelled))
    classes = np.array([int(path.name.partition("_")[0]) for path in paths])
    reference = probabilities(exact, paths)
    print(f"{len(paths)} labelled photos, fp32: top-1 {np.mean(reference.argmax(axis=1) == classes):.2%}")
    if default.precision != "fp32":
        reduced = probabilities(default, paths)
        accuracy = np.mean(reduced.argmax(axis=1) == classes)
        print(f"{default.precision}: top-1 {accuracy:.2%}, {total_variation(reduced, reference)} from fp32")


if __name__ == "__main__":
    main()
