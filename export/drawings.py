"""Generated pictures, for an export that has no real ones."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from alexserve.model.geometry import PICTURE_SIZE, Picture


def draw_pictures(count: int, seed: int) -> list[Picture]:
    random = np.random.default_rng(seed)
    return [_draw(random) for _ in range(count)]


def _draw(random: np.random.Generator) -> Picture:
    """Overlapping shapes of every size on a smooth ground: edges and textures much as a photo has them."""
    ground = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
    image = ground.resize((PICTURE_SIZE, PICTURE_SIZE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    saturation = random.uniform(0.2, 1)
    for radius in sorted(np.exp(random.uniform(1, 4.5, random.integers(5, 120))), reverse=True):
        colour = tuple(
            int(level) for level in saturation * random.integers(256, size=3) + (1 - saturation) * random.integers(256)
        )
        centre = random.uniform(0, PICTURE_SIZE, 2)
        corners = (centre + radius * random.uniform(-1, 1, (4, 2))).ravel().tolist()
        match random.integers(3):
            case 0:
                pen.circle(centre.tolist(), radius / 2, colour)
            case 1:
                pen.polygon(corners, colour)
            case _:
                pen.line(corners, colour, int(random.integers(1, 6)))
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.5))))
    grain = random.normal(0, random.uniform(0, 10), blurred.shape)
    return np.asarray(np.clip(blurred + grain, 0, 255), np.uint8)
