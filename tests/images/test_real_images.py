"""These need real images, and are skipped without them."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageCms, ImageOps

from alexserve import Classifier
from alexserve.images.decoding import Decoder
from tests.support.images import difference, encoded
from tests.support.processes import serving
from tests.support.reference import by_index, distance


def as_a_viewer_shows_it(path):
    """Converted at full size, step by step."""
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):
        levels = np.asarray(image)
        levels = np.where(levels == image.info.get("transparency"), 65535, levels)
        image = Image.fromarray(np.rint(levels / 257).astype(np.uint8))
    opacity = image.convert("RGBA").getchannel("A")
    if image.mode != "CMYK":
        image = image.convert("RGBA").convert("RGB")
    if profile:
        image = ImageCms.profileToProfile(image, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    page = Image.new("RGB", image.size, "white")
    page.paste(image.convert("RGB"), mask=opacity)
    return encoded(page, compress_level=1)


def test_ordinary_files_answer_as_a_plain_png_does(real_data, server):
    paths = sorted(real_data.glob("ordinary/*/*"))
    assert paths
    for path in paths:
        original, plain = path.read_bytes(), as_a_viewer_shows_it(path)
        assert difference(Decoder().decode(original).pixels, Decoder().decode(plain).pixels) < 0.5, path
        first, second = (by_index(server.predict(file).json()["results"][0]) for file in (original, plain))
        with Image.open(path) as image:
            decoded_at_reduced_size = image.format == "JPEG" and min(image.size) >= 1024
        assert distance(first, second) <= (0.03 if decoded_at_reduced_size else 0), path


def test_the_built_in_model_knows_its_flowers(real_data, server):
    paths = sorted(real_data.glob("flowers/val/*/*"))

    def top1(running):
        labels = [running.predict(path.read_bytes()).json()["results"][0]["predictions"][0]["label"] for path in paths]
        return np.mean([label == path.parent.name for label, path in zip(labels, paths, strict=True)])

    with serving("--precision=fp32") as exact:
        assert top1(server) >= max(0.89, top1(exact) - 0.005)


def test_novelty_tells_other_photos_from_flowers(real_data):
    with Classifier() as classifier:
        flowers, others = (
            np.array([result.novelty for result in classifier.stream(paths)])
            for paths in (sorted(real_data.glob("flowers/train/*/*"))[::5], real_data.glob("photos/*"))
        )
    assert (others[:, None] > flowers).mean() >= 0.85
