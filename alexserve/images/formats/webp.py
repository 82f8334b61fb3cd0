"""WebP, and the first frame of an animated one."""

import struct
from io import BytesIO
from typing import Final

from PIL import Image
from PIL.WebPImagePlugin import WebPImageFile

from alexserve.images.formats.reader import MAX_METADATA, Reader, loaded, require_bytes
from alexserve.images.formats.tiff_tags import exif_orientation

_CODEC_CHUNKS: Final = (b"VP8X", b"ANIM", b"ANMF", b"ALPH", b"VP8 ", b"VP8L")
_HAS_PROFILE, _HAS_EXIF = 0x20, 0x08


class WebpReader(Reader):
    bytes_per_pixel = 16
    seconds_per_pixel = 2.5e-8
    seconds_per_byte = 6e-8

    def read_header(self) -> None:
        head = self.file.at(0, 30)
        self._end, self._flags = 8 + int.from_bytes(head[4:8], "little"), 0
        if head[12:16] == b"VP8X":
            self._flags = head[20]
            self.size = int.from_bytes(head[24:27], "little") + 1, int.from_bytes(head[27:30], "little") + 1
        elif head[12:16] == b"VP8L":
            bits = int.from_bytes(head[21:25], "little")
            self.size = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        else:
            width, height = struct.unpack_from("<HH", head, 26)
            self.size = width & 0x3FFF, height & 0x3FFF
        self.coded_bytes = min(self._end, self.file.size, self.max_coded_bytes(8))

    def peak_bytes(self) -> float:
        return super().peak_bytes() + 2 * self.coded_bytes  # Pillow and libwebp each copy the file

    def inspect(self) -> None:
        self._chunks: dict[bytes, tuple[int, int]] = {}
        position = 12
        while position < self._end and len(head := self.file.at(position, 8)) == 8:
            kind, length = struct.unpack("<4sI", head)
            self._chunks.setdefault(kind, (position + 8, length))
            position += 8 + length + length % 2
            # A long animation's further frames are not worth a visit, unless its EXIF lies beyond them.
            if not any(kind) or (kind in (b"ANMF", b"VP8 ", b"VP8L") and not self._flags & _HAS_EXIF):
                break
        coded = [self._chunks[kind] for kind in _CODEC_CHUNKS if kind in self._chunks]
        if any(start + length > self.file.size for start, length in coded):
            raise EOFError("it ends within its pixels")
        require_bytes("the WebP image's data", sum(length for _, length in coded), self.max_coded_bytes(8))

    def load(self) -> Image.Image:
        (stream := BytesIO()).write(b"RIFF....WEBP")
        for kind, (start, length) in self._chunks.items():
            if kind in _CODEC_CHUNKS:
                self.file.copy(start - 8, 8 + length, stream)
                stream.write(bytes(length % 2))
        length = stream.tell() - 8
        stream.seek(4)
        stream.write(struct.pack("<I", length))
        stream.seek(0)
        image = loaded(WebPImageFile(stream))
        self.orientation = exif_orientation(self._metadata(b"EXIF", _HAS_EXIF))
        image.info["icc_profile"] = self._metadata(b"ICCP", _HAS_PROFILE)
        return image

    def _metadata(self, kind: bytes, flag: int) -> bytes:
        start, length = self._chunks.get(kind, (0, 0))
        if kind == b"EXIF":
            length = min(length, MAX_METADATA)
        return self.file.at(start, length) if self._flags & flag else b""
