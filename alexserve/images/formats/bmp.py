"""BMP. It has no metadata worth stripping, so Pillow reads the file directly."""

import struct
from typing import IO, Final, cast

from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile

from alexserve.errors import TooLarge
from alexserve.images.formats.reader import Reader, loaded

_RUN_LENGTH_CODED: Final = (1, 2)
_MAX_RUN_LENGTH_PIXELS: Final = 5_000_000  # Pillow decodes these in Python, a pixel at a time


class BmpReader(Reader):
    def read_header(self) -> None:
        head = self.file.at(14, 20).ljust(20)
        (length,) = struct.unpack_from("<I", head)
        if length > 124:
            raise ValueError("its header is of no known kind")
        width, height, compression = (
            (*struct.unpack_from("<HH", head, 4), 0) if length == 12 else struct.unpack_from("<Ii4xI", head, 4)
        )
        self.size, self._has_runs = (width, abs(height)), compression in _RUN_LENGTH_CODED

    def seconds(self) -> float:
        return self.pixels * 2e-7 + min(self.file.size, 4 * self.pixels) * 5e-7 if self._has_runs else super().seconds()

    def inspect(self) -> None:
        if not self._has_runs:
            return
        if self.pixels > _MAX_RUN_LENGTH_PIXELS:
            raise TooLarge(
                f"the image is {self.size[0]} x {self.size[1]}, "
                f"over the limit of {_MAX_RUN_LENGTH_PIXELS / 1e6:g} megapixels for a run-length coded BMP"
            )
        self.file.max_parts += 2 * (self.pixels + self.size[1])  # two reads for each run and for each end of row

    def load(self) -> Image.Image:
        self.file.seek(0)
        return loaded(BmpImageFile(cast("IO[bytes]", self.file)))
