"""Labelled images that a network can learn in seconds."""

from PIL import Image

from tests.support.images import scene

TINTS = {"blé": "gold", "sky": "blue", "turf": "green"}
TINY = "[network]\nwidths = [8, 8, 8, 8, 8]\nhidden_width = 32\n"
HASTY = f"{TINY}[optimisation]\nrate = 0.03\n"  # learns in tens of steps, where the default takes thousands


def tinted(label, seed):
    return Image.blend(scene(seed, (64, 64)), Image.new("RGB", (64, 64), TINTS[label]), 0.6)


def write_classes(folder, count, labels=TINTS):
    for label in labels:
        (folder / label).mkdir(parents=True)
        for seed in range(count):
            tinted(label, seed).save(folder / label / f"{seed}.JPG", "JPEG")
    return folder


def recipe_file(folder, text=TINY):
    (path := folder / "recipe.toml").write_text(text)
    return path
