"""PNG, and the default image of an animated one."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Final

from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from alexserve.images.cicp import Cicp
from alexserve.images.formats.reader import MAX_METADATA, Reader, loaded
from alexserve.images.formats.tiff_tags import exif_orientation

_HEADER_END: Final = 33
_CHANNELS: Final = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_TRANSPARENCY_LENGTHS: Final = {0: range(2, 3), 2: range(6, 7), 3: range(257)}  # by colour type, as above
_WANTED: Final = {b"PLTE", b"tRNS", b"iCCP", b"cICP", b"eXIf"}
_EXIF_AS_TEXT: Final = b"Raw profile type exif\0"  # as ImageMagick and exiv2 write it


class PngReader(Reader):
    seconds_per_byte = 1.5e-8

    def read_header(self) -> None:
        self._header = self.file.at(0, _HEADER_END)
        kind, width, height, bits, self._colour_type = struct.unpack_from(">4sIIBB", self._header, 12)
        if kind != b"IHDR" or self._colour_type not in _CHANNELS:
            raise ValueError("it does not start with a valid IHDR chunk")
        self.size = width, height
        self.coded_bytes = min(self.file.size, self.max_coded_bytes(16))
        self.seconds_per_pixel = 1e-8 + 4e-10 * bits * _CHANNELS[self._colour_type]

    def load(self) -> Image.Image:
        metadata: dict[bytes, bytes] = {}
        pixel_chunks = []
        for kind, start, length in self._chunks():
            if kind == b"IDAT":
                pixel_chunks.append((start, length))
            elif kind not in metadata and (
                kind in _WANTED or (kind in (b"tEXt", b"zTXt") and self.file.at(start, 22) == _EXIF_AS_TEXT)
            ):
                metadata[kind] = self._content(kind, start, length)

        (stream := BytesIO()).write(self._header)
        if len(metadata.get(b"tRNS", b"")) not in _TRANSPARENCY_LENGTHS.get(self._colour_type, ()):
            metadata[b"tRNS"] = b""
        stream.writelines(_chunk(kind, metadata[kind]) for kind in (b"PLTE", b"tRNS") if metadata.get(kind))
        stream.write(b"\x7f\xff\xff\xffIDAT")  # a single IDAT chunk of maximum length holds all the pixel data
        end = stream.tell() + self.coded_bytes
        for start, length in pixel_chunks:
            self.file.copy(start, min(length, end - stream.tell()), stream)
        image = _decode(stream)

        self.orientation = exif_orientation(metadata.get(b"eXIf") or _exif_in_text(metadata))
        cicp = metadata.get(b"cICP", b"")
        if len(cicp) == 4 and (colours := Cicp(cicp[0], cicp[1], bool(cicp[3]))).is_known():
            image.info["cicp"] = colours  # in PNG, cICP overrides an ICC profile
        elif profile := metadata.get(b"iCCP"):
            image.info["icc_profile"] = _inflated(profile)
        return image

    def _chunks(self) -> Iterator[tuple[bytes, int, int]]:
        position = _HEADER_END
        while len(head := self.file.at(position, 8)) == 8:
            length, kind = struct.unpack(">I4s", head)
            if kind == b"IEND" or not kind.isalnum():
                return
            yield kind, position + 8, length
            position += length + 12

    def _content(self, kind: bytes, start: int, length: int) -> bytes:
        """Empty if the chunk's checksum is wrong. Viewers ignore such a chunk, unless it is the palette."""
        content = self.file.at(start, length)
        if struct.pack(">I", zlib.crc32(content, zlib.crc32(kind))) == self.file.at(start + length, 4):
            return content
        if kind == b"PLTE":
            raise ValueError("its palette has a wrong checksum")
        return b""


def _decode(stream: BytesIO) -> Image.Image:
    """Pillow silently leaves missing rows blank. To notice, mark the last rows and check that they get overwritten."""
    unwritten = None
    for mark in (165, 90):  # a real pixel may equal one mark, but not both
        stream.seek(0)
        image = PngImageFile(stream)
        image.im = canvas = Image.new(image.mode, image.size, None).im
        # An interlaced image ends with its last odd row.
        probes = unwritten or [(image.width - 1, max(0, image.height - rows)) for rows in (1, 2)]
        for probe in probes:
            canvas.putpixel(probe, mark)
        marked = canvas.getpixel(probes[0])
        loaded(image)
        if not (unwritten := [probe for probe in probes if canvas.getpixel(probe) == marked]):
            return image
        del image, canvas
    raise EOFError("its last rows are missing")


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def _inflated(content: bytes) -> bytes:
    """Inflates what follows a chunk's keyword and method. Stops one byte over the limit, so the caller can refuse."""
    try:
        return zlib.decompressobj().decompress(content.partition(b"\0")[2][1:], MAX_METADATA + 1)
    except zlib.error:
        return b""


def _exif_in_text(metadata: dict[bytes, bytes]) -> bytes:
    text = metadata.get(b"tEXt") or _inflated(metadata.get(b"zTXt", b""))
    with suppress(ValueError):
        return bytes.fromhex(text.split(b"\n", 3)[-1].decode())
    return b""
