"""The first frame of a GIF."""

import struct
from io import BytesIO

from PIL import Image
from PIL.GifImagePlugin import GifImageFile

from alexserve.images.formats.reader import Reader, loaded


class GifReader(Reader):
    bytes_per_pixel = 3
    seconds_per_pixel = 1.5e-8

    def read_header(self) -> None:
        width, height, flags = struct.unpack("<6xHHB2x", self.file.at(0, 13))
        self._header = self.file.at(0, 13 + (6 << (flags & 7) if flags & 0x80 else 0))
        self._control, position = b"", len(self._header)
        while (head := self.file.at(position, 9))[:1] != b",":
            if head[:1] in (b"", b";"):
                raise EOFError("it has no frame")
            if head.startswith(b"!\xf9\4"):  # a graphic control extension, which gives the transparent colour
                self._control = head[:7] + b"\0"
            position = self._after_blocks(position + 2) if head.startswith(b"!") else position + 1
        left, top, frame_width, frame_height = struct.unpack("<xHHHH", head)
        self.size, self._start = (max(width, left + frame_width), max(height, top + frame_height)), position
        self.coded_bytes = min(self.file.size - position, self.max_coded_bytes(4))

    def _after_blocks(self, position: int) -> int:
        while length := int.from_bytes(self.file.at(position, 1)):
            position += 1 + length
        return position + 1

    def load(self) -> Image.Image:
        (stream := BytesIO()).write(self._header + self._control)
        self.file.copy(self._start, self.coded_bytes, stream)
        stream.seek(0)
        return loaded(GifImageFile(stream))
