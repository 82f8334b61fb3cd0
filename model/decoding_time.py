"""A quick, rough estimate of how long an image takes to decode."""

import os
import struct
from pathlib import Path
from typing import Final

from PIL import Image

_LEAST: Final = 0.0005
_UNKNOWN: Final = 0.05


def estimated_seconds(source: str | os.PathLike[str] | bytes | Image.Image, max_pixels: int) -> float:
    if isinstance(source, Image.Image):
        return _LEAST + source.width * source.height * 5e-9
    try:
        if not isinstance(source, bytes):
            return _LEAST + Path(source).stat().st_size * 2e-8
        pixels, seconds_a_pixel = _declared(source)
    except (OSError, ValueError, IndexError, struct.error):
        return _UNKNOWN
    return _LEAST + len(source) * 1e-8 + (pixels * seconds_a_pixel if pixels <= max_pixels else 0)


def _declared(data: bytes) -> tuple[int, float]:
    if data.startswith(b"\x89PNG"):
        width, height = struct.unpack_from(">II", data, 16)
        return width * height, 1.5e-8
    if data.startswith(b"\xff\xd8"):
        position = 2
        for _ in range(64):
            marker, length, height, width = struct.unpack_from(">xBHxHH", data, position)
            if marker in (0xC0, 0xC1, 0xC2):
                return width * height, 8e-9 if marker == 0xC2 else 2e-9
            position += 2 + length
    raise ValueError("the size is not known")
