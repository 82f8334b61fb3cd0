"""Synthetic images, for exports that have no real ones and to add non-photos to `--other`."""

from itertools import cycle, islice
from string import ascii_lowercase

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from alexserve.images.preprocessing import IMAGE_SIZE, Pixels


def synthetic_images(count: int, seed: int, side: int = IMAGE_SIZE) -> list[Pixels]:
    random = np.random.default_rng(seed)
    return [_scaled(_shapes(random), side) for _ in range(count)]


def synthetic_non_photos(count: int, side: int) -> list[Pixels]:
    """Blank frames, pages of text and drawings, in turn."""
    random = np.random.default_rng(3)
    return [_scaled(kind(random), side) for kind in islice(cycle([_blank, _page, _shapes]), count)]


def _scaled(image: Pixels, side: int) -> Pixels:
    return np.asarray(Image.fromarray(image).resize((side, side)))


def _blank(random: np.random.Generator) -> Pixels:
    """One colour, or a smooth blend of a few."""
    side = random.choice([1, 1, 2])
    corners = Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8))
    return np.asarray(corners.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))


def _page(random: np.random.Generator) -> Pixels:
    """Lines of text and a few panels, as in a document or a screenshot."""
    paper, ink = ("white", "black") if random.random() < 0.7 else ("black", "white")
    canvas = ImageDraw.Draw(image := Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), paper))
    for _ in range(random.integers(4)):
        corners = np.sort(random.integers(IMAGE_SIZE, size=(2, 2)), axis=0).ravel().tolist()
        canvas.rectangle(corners, tuple(random.integers(256, size=3).tolist()))
    size = int(random.integers(5, 24))
    for top in range(0, IMAGE_SIZE, 3 * size // 2):
        line = "".join(random.choice(list(ascii_lowercase + 5 * " "), random.integers(2 * IMAGE_SIZE // size)))
        canvas.text((size, top), line, ink, font_size=size)
    return np.asarray(image)


def _shapes(random: np.random.Generator) -> Pixels:
    """Overlapping shapes of every size on a smooth background: they give photo-like edges and textures."""
    background = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
    image = background.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    saturation = random.uniform(0.2, 1)
    for radius in sorted(np.exp(random.uniform(1, 4.5, random.integers(5, 120))), reverse=True):
        colour = tuple(
            int(level) for level in saturation * random.integers(256, size=3) + (1 - saturation) * random.integers(256)
        )
        centre = random.uniform(0, IMAGE_SIZE, 2)
        corners = (centre + radius * random.uniform(-1, 1, (4, 2))).ravel().tolist()
        match random.integers(3):
            case 0:
                canvas.circle(centre.tolist(), radius / 2, colour)
            case 1:
                canvas.polygon(corners, colour)
            case _:
                canvas.line(corners, colour, int(random.integers(1, 6)))
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.5))))
    noise = random.normal(0, random.uniform(0, 10), blurred.shape)
    return np.asarray(np.clip(blurred + noise, 0, 255), np.uint8)
