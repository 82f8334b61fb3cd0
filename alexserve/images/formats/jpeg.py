"""JPEG, and the first image of an MPO."""

import math
import re
import struct
from collections.abc import Iterator
from io import BytesIO
from typing import Final

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from alexserve.errors import TooLarge, UnreadableImage
from alexserve.images.colour import is_srgb
from alexserve.images.formats.reader import MAX_METADATA, ImageFile, Raster, Reader, loaded, require_bytes
from alexserve.images.formats.tiff_tags import exif_orientation
from alexserve.images.preprocessing import IMAGE_SIZE

_SOS, _EOI, _APP0, _APP1, _APP2, _APP14 = 0xDA, 0xD9, 0xE0, 0xE1, 0xE2, 0xEE
_TABLES: Final = {0xC4, 0xCC, 0xDB, 0xDD}
_FRAMES: Final = set(range(0xC0, 0xD0)) - _TABLES
_HUFFMAN_SEQUENTIAL: Final = {0xC0, 0xC1}
_PROGRESSIVE: Final = {0xC2, 0xCA}
_LOSSLESS: Final = 0xC3
_MARKER: Final = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # not a restart marker, which belongs to its scan
_JFIF: Final = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
_END: Final = b"\xff\xd9"
_MODES: Final = {1: ("L", "GRAY"), 3: ("RGBX", "RGBX"), 4: ("CMYK", "CMYK")}  # Pillow's name, and simplejpeg's
_SEARCH_BLOCK: Final = 1 << 15
_MAX_HEADER: Final = 1 << 18  # without its metadata


class JpegReader(Reader):
    def read_header(self) -> None:
        self._header, self._kind = bytearray(b"\xff\xd8"), 0
        self._exif: list[tuple[int, int]] = []
        self._profile: list[tuple[int, int]] = []
        for marker, start, length in _segments(self.file, 2, self.file.size, bytes_per_part=4):
            if marker == _SOS:
                break
            if marker in _TABLES or marker in _FRAMES:
                self._header += (segment := self.file.at(start - 4, length + 4))
                self.file.count_parts(length >> 10)
                require_bytes("the JPEG file's header", len(self._header), _MAX_HEADER)
                if marker in _FRAMES and not self._kind:
                    self._read_frame(marker, segment[4:])
            elif marker in (_APP0, _APP1, _APP2, _APP14):
                self._note_metadata(marker, start, length)
        else:
            raise EOFError("it ends before its pixels begin")
        if not self._kind:
            raise ValueError("it has no frame header")
        self._start = start - 4
        self._has_many_scans = self._kind in _PROGRESSIVE or self.file.at(start, 1)[0] < len(self._components)
        self.coded_bytes = min(self.file.size - self._start, self.max_coded_bytes(8))

    def _read_frame(self, marker: int, frame: bytes) -> None:
        bits, height, width, count = struct.unpack_from(">BHHB", frame)
        if bits != 8 or count not in _MODES:
            raise UnreadableImage(f"the JPEG has {count} channels of {bits} bits: only 1, 3 or 4 of 8 bits can be read")
        self.size, self._kind, self._components = (width, height), marker, frame[6::3][:count]
        self._mode, self._colorspace = _MODES[count]
        areas = [(factors >> 4) * (factors & 15) for factors in frame[7::3][:count]]
        self._samples_per_pixel = sum(areas) / max(areas)
        if marker != _LOSSLESS:
            # libjpeg can decode at 1/2, 1/4 or 1/8 size. Keep twice the target size, so that the resize can antialias.
            min_side = 2 * max(self.target_side, IMAGE_SIZE)
            self.reduction = next((times for times in (8, 4, 2) if min(self.size) >= times * min_side), 1)

    def _note_metadata(self, marker: int, start: int, length: int) -> None:
        head = self.file.at(start, min(length, 14))
        if marker == _APP0 and head.startswith(b"JFIF\0") and length >= 14:
            self._header += _JFIF  # this and Adobe's segment tell libjpeg what the channels mean
        elif marker == _APP14 and head.startswith(b"Adobe") and length >= 12:
            self._header += b"\xff\xee\0\x0e" + head[:12]
        elif marker == _APP1 and head.startswith(b"Exif\0\0"):
            self._exif.append((start + 6, length - 6))
        elif marker == _APP2 and head.startswith(b"ICC_PROFILE\0") and length >= 14:
            self._profile.append((start + 12, length - 12))

    def peak_bytes(self) -> float:
        coefficients = 2 * self._samples_per_pixel if self._has_many_scans else 0  # full size, even when reduced
        return self.pixels * (4 / self.reduction**2 + coefficients) + 2 * self.coded_bytes

    def seconds(self) -> float:
        per_pixel = 1e-9 + (4e-8 if self._mode == "CMYK" else 5e-9) / self.reduction**2
        if self._has_many_scans:
            scans = self.file.at(self._start, _SEARCH_BLOCK).count(b"\xff\xda")
            per_pixel += 6e-10 * min(max(scans, 10), self._max_scans())
        per_byte = 8e-9 if self._kind in _HUFFMAN_SEQUENTIAL else 3e-8 if self._kind < 0xC8 else 2e-7
        return self.pixels * per_pixel + self.coded_bytes * per_byte

    def _max_scans(self) -> int:
        """Each scan costs a pass over the whole image, however few bytes it has. Real encoders write up to 18."""
        return min(100, max(32, 500_000_000 // self.pixels))

    def inspect(self) -> None:
        if not self._has_many_scans:
            return
        unfinished = {component: set(range(64)) for component in self._components}
        scans, limit = 0, self._max_scans()
        for marker, start, length in _segments(self.file, self._start, self._start + self.coded_bytes, 1 << 14):
            if marker != _SOS:
                continue
            if (scans := scans + 1) > limit:
                raise TooLarge(f"the JPEG has more than {limit} scans, which is the limit for an image of its size")
            scan = self.file.at(start, length)
            first, last, bits = scan[-3:] if self._kind in _PROGRESSIVE else (0, 63, 0)
            if bits & 15 == 0:  # this scan has the last bit of these coefficients
                for component in unfinished.keys() & scan[1:-3:2]:
                    unfinished[component].difference_update(range(first, last + 1))
        if any(unfinished.values()):
            raise EOFError("its last scans are missing")

    def load(self) -> Raster:
        (stream := BytesIO()).write(self._header)
        self.file.copy(self._start, self.coded_bytes, stream)
        if self.file.at(self._start + max(0, self.coded_bytes - 1024), 1024) == bytes(1024):
            # An interrupted download can leave zeros, which would decode as pixels.
            stream.seek(stream.truncate(len(stream.getvalue().rstrip(b"\0"))))
        stream.write(_END)  # viewers accept a file with no end marker, but libjpeg does not
        profile = self._icc_profile()
        image = self._decode(stream.getvalue(), as_array=self._mode == "RGBX" and is_srgb(profile))
        if isinstance(image, Image.Image) and profile:
            image.info["icc_profile"] = profile
        self.orientation = exif_orientation(b"".join(self.file.at(*part) for part in self._exif[:16]))
        return image

    def _icc_profile(self) -> bytes:
        """Empty if there is none, or if a part of it is missing."""
        if 0 < len(self._profile) < 256 and sum(length for _, length in self._profile) <= MAX_METADATA:
            parts = sorted(self.file.at(*part) for part in self._profile)  # each starts with its index, then the count
            if parts[0][1] == len(parts):
                return b"".join(part[2:] for part in parts)
        return b""

    def _decode(self, data: bytes, as_array: bool) -> Raster:
        """Tries simplejpeg first: Pillow hides libjpeg's warnings, and silently fills in a truncated image."""
        if self._kind != _LOSSLESS:
            try:
                return self._decode_strictly(data, as_array)
            except ValueError as warning:
                if self._has_many_scans and re.search("premature end|instead of RST", str(warning), re.IGNORECASE):
                    raise EOFError("a scan ends early") from warning
        # Most warnings are about harmless faults, so fall back to Pillow.
        if self._kind in _HUFFMAN_SEQUENTIAL and not self._has_many_scans:
            # With no marker after the scan, Pillow notices when data runs out. libjpeg reads 8 bytes ahead.
            end = _find_marker(ImageFile(BytesIO(data)), len(self._header) + 4, len(data))
            data = data[:end] + b"\xff\0" * 8
        image = JpegImageFile(BytesIO(data))
        image.draft(None, (self.size[0] // self.reduction, self.size[1] // self.reduction))
        return loaded(image)

    def _decode_strictly(self, data: bytes, as_array: bool) -> Raster:
        width, height = (math.ceil(side / self.reduction) for side in self.size)
        min_width, min_height = (width, height) if self.reduction > 1 else (0, 0)
        colorspace = "RGB" if as_array else self._colorspace
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(data, colorspace, min_width=min_width, min_height=min_height)
        if pixels.shape[:2] != (height, width):
            raise ValueError("simplejpeg chose another size")
        if self._mode == "CMYK":
            np.invert(pixels, out=pixels)  # Adobe stores inks inverted
        return pixels if as_array else Image.frombuffer(self._mode, (width, height), pixels, "raw", self._mode, 0, 1)


def _segments(file: ImageFile, position: int, end: int, bytes_per_part: int) -> Iterator[tuple[int, int, int]]:
    """Yields each segment's marker, content offset and content length, up to the end marker.

    The bytes between segments (junk or scan data) count towards the file's limit on parts.
    """
    while position < end:
        head = file.at(position, 4)
        if not _MARKER.match(head):
            found = _find_marker(file, position, min(end, position + bytes_per_part * file.max_parts))
            file.count_parts((found - position) // bytes_per_part)
            position = found
        elif head[1] == _EOI or len(head) < 4:
            return
        else:
            length = max(0, (head[2] << 8 | head[3]) - 2)
            yield head[1], position + 4, length
            position += 4 + length


def _find_marker(file: ImageFile, start: int, end: int) -> int:
    """The offset of the next marker, or `end` if there is none."""
    for position in range(start, end, _SEARCH_BLOCK):
        if found := _MARKER.search(file.at(position, min(_SEARCH_BLOCK, end - position) + 1)):
            return position + found.start()
    return end
