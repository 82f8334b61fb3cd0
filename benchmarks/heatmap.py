"""How often the hottest cell of a heat map is on the object.

Each held-out image of DATA is shrunk to 96 pixels, and pasted at a random place on a 256-pixel image from BACKGROUNDS.
"""

import random
from pathlib import Path

import click
import numpy as np
from PIL import Image

from alexserve import Classifier, ExplainedResult
from alexserve.datasets.folders import find_images
from alexserve.datasets.reader import find_held_out
from alexserve.images.decoding import Decoder

SIDE = 96


def hottest_point(result: ExplainedResult) -> np.ndarray:
    """The centre of the hottest cell, as x and y."""
    heat, (corner, opposite) = np.array(result.heatmap), np.reshape(result.box, (2, 2))
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    return corner + (opposite - corner) * (np.array([column, row]) + 0.5) / len(heat)


@click.command(help=__doc__)
@click.argument("model")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("backgrounds", type=click.Path(exists=True, path_type=Path))
def main(model: str, data: Path, backgrounds: Path) -> None:
    decoder, background_paths, generator = Decoder(), list(find_images(backgrounds)), random.Random(0)
    hits: dict[str, list[bool]] = {"the true label": [], "the top label": [], "the top label, where it is right": []}
    with Classifier(model) as classifier:
        for path, label in find_held_out(data):
            image = Image.fromarray(decoder.decode(generator.choice(background_paths)).pixels)
            left, top = (generator.randint(0, image.width - SIDE) for _ in range(2))
            image.paste(Image.fromarray(decoder.decode(path).pixels).resize((SIDE, SIDE)), (left, top))
            for name, asked in [("the true label", label), ("the top label", None)]:
                offset = hottest_point(result := classifier.explain(image, label=asked)) - (left, top)
                hits[name].append(bool(((offset >= 0) & (offset < SIDE)).all()))
            if result.label == label:
                hits["the top label, where it is right"].append(hits["the top label"][-1])
    for name, each in hits.items():
        print(f"{np.mean(each):.1%} of {len(each)}, for {name}")


if __name__ == "__main__":
    main()
