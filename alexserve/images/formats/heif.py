"""HEIC and AVIF, which are two codecs in one container."""

import math
import struct
from io import BytesIO
from typing import Final

import pillow_heif
from PIL import Image, ImageFile
from PIL.AvifImagePlugin import AvifImageFile

from alexserve.images.cicp import Cicp
from alexserve.images.formats.av1 import coded_pixels
from alexserve.images.formats.heif_boxes import Container, Item
from alexserve.images.formats.reader import Reader, loaded, require_bytes
from alexserve.images.formats.tiff_tags import exif_orientation

_METADATA: Final = (b"Exif", b"mime")
_OTHER_FRAMES_BYTES: Final = 124 << 20  # the codecs need the whole file, with all its frames


class HeifReader(Reader):
    seconds_per_byte = 1e-7

    def read_header(self) -> None:
        self._container = container = Container(self.file)
        # libavif decodes either a track or the primary item, depending on the file's brands.
        self._parts = container.tracks + ([container.primary] if container.primary else [])
        if not self._parts:
            raise ValueError("it has no primary image")
        self.size = max((part.size for part in self._parts), key=math.prod)
        for part in self._parts:  # the list grows as we go, and the limit on parts stops a cycle
            self.file.count_parts(len(part.inputs))
            self._parts += part.inputs
        self._is_avif = any(part.kind == b"av01" for part in self._parts)
        counts = [(self._pixels_of(part), part.kind == b"grid") for part in self._parts]
        self._pixels = max(sum(pixels for pixels, is_grid in counts if not is_grid), *(pixels for pixels, _ in counts))
        self.bytes_per_pixel, self.seconds_per_pixel = (10, 3e-8) if self._is_avif else (8, 5e-8)
        if any(part.has_large_samples for part in self._parts):
            self.bytes_per_pixel, self.seconds_per_pixel = 16, 2 * self.seconds_per_pixel
        self.coded_bytes = container.end

    def _pixels_of(self, item: Item) -> int:
        """Only AV1 streams need counting: libheif itself refuses an HEVC stream much larger than declared."""
        return max(math.prod(item.size), coded_pixels(self.file, item.extents) if item.kind == b"av01" else 0)

    @property
    def pixels(self) -> int:
        return self._pixels

    def peak_bytes(self) -> float:
        return super().peak_bytes() + 2 * self.coded_bytes

    def exceeds_pillows_limit(self) -> bool:
        return self._is_avif and 2 * self.pixels > (Image.MAX_IMAGE_PIXELS or math.inf)  # AVIF gets half of it

    def inspect(self) -> None:
        self.check_coded_pixels("the file's tiles, layers or coded frames add up to")
        # Items may overlap, so their sum is not bounded by the file's size.
        item_bytes = sum(length for item in self._container.items.values() for _, length in item.extents)
        require_bytes(
            "the file's data", max(self.coded_bytes, item_bytes), _OTHER_FRAMES_BYTES + self.max_coded_bytes(8)
        )

    def load(self) -> Image.Image:
        self.file.copy(0, self.coded_bytes, stream := BytesIO())
        for item in self._container.items.values():
            if item.kind in _METADATA:  # browsers orient these formats by their boxes, and ignore EXIF and XMP
                stream.seek(item.kind_at)
                stream.write(b"skip")
        stream.seek(0)
        plugin: type[ImageFile.ImageFile] = AvifImageFile if self._is_avif else pillow_heif.HeifImageFile
        image = loaded(plugin(stream))
        self.size = image.size  # libheif has already cropped and rotated it
        self.orientation = exif_orientation(image.info.get("exif") or b"")  # Pillow reports libavif's rotation as EXIF
        if not image.info.get("icc_profile") and (nclx := next((part.nclx for part in self._parts if part.nclx), b"")):
            image.info["cicp"] = Cicp(*struct.unpack_from(">HH", nclx))
        return image
