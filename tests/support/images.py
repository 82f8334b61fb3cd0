"""Images that the tests generate."""

import struct
import zlib
from io import BytesIO

import numpy as np
from PIL import Image

import alexserve.images.formats.detection  # noqa: F401 (lets Pillow write HEIC)
from alexserve.export.synthetic_images import synthetic_images
from alexserve.images.decoding import Decoder


def scene(seed=0, size=(256, 256)):
    """Nothing in it is symmetric, so a wrong turn or flip shows."""
    return Image.fromarray(synthetic_images(1, seed)[0]).resize(size, Image.Resampling.BICUBIC)


def encoded(image, file_format="PNG", **options):
    image.save(file := BytesIO(), file_format, **options)
    return file.getvalue()


def photo(seed=0, size=(320, 256)):
    return encoded(scene(seed, size), "JPEG", quality=90)


def png_claiming(width, height):
    """A tiny file whose header promises an image of any size."""
    real = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + real[24:29]
    return real[:12] + header + struct.pack(">I", zlib.crc32(header)) + real[33:]


def decode(source):
    return Decoder().decode(source).pixels


def difference(image, expected):
    """The mean difference, in levels out of 255."""
    return np.abs(np.asarray(image, float) - np.asarray(expected, float)).mean()
