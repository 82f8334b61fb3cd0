"""Which layer makes the best embedding: how often an image's five nearest neighbours are in its own class."""

from pathlib import Path

import click
import torch
from torch import Tensor

from alexserve.datasets.decoded import decode_examples
from alexserve.datasets.reader import find_held_out
from alexserve.images.preprocessing import CROPS
from alexserve.model.network import AlexNet, normalise
from alexserve.model.sources import load_weights

NEIGHBOURS = 5


def candidates(network: AlexNet, crops: Tensor) -> dict[str, Tensor]:
    maps = network.features(crops)
    fc6 = network.classifier[:3](maps.flatten(1))
    fc7 = network.classifier[3:6](fc6)
    return {"conv5": maps.flatten(1), "conv5, max-pooled": maps.amax((2, 3)), "fc6": fc6, "fc7": fc7}


def precision(vectors: Tensor, classes: Tensor) -> float:
    vectors = torch.nn.functional.normalize(vectors)
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).topk(NEIGHBOURS).indices
    return float((classes[nearest] == classes[:, None]).float().mean())


@click.command(help=__doc__)
@click.argument("source")
@click.argument("folders", nargs=-1, type=click.Path(exists=True, path_type=Path))
@torch.no_grad()
def main(source: str, folders: list[Path]) -> None:
    checkpoint = load_weights(source)
    for folder in folders:
        data = decode_examples(find_held_out(folder), "images")
        classes = torch.tensor([data.labels.index(label) for label in data.labels])
        crops = torch.stack([torch.from_numpy(CROPS[0].of(image)) for image in data.images]).permute(0, 3, 1, 2)
        parts = [candidates(checkpoint.network, normalise(part, checkpoint.preprocessing)) for part in crops.split(32)]
        scores = {name: precision(torch.cat([part[name] for part in parts]), classes) for name in parts[0]}
        print(folder.name, *(f"{name} {score:.1%}" for name, score in scores.items()), sep=" | ")


if __name__ == "__main__":
    main()
