"""The first page of a TIFF."""

import ctypes
import math
from contextlib import suppress
from io import BytesIO
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffTags
from PIL import TiffImagePlugin as Tiff

from alexserve.errors import TooLarge, UnreadableImage
from alexserve.images.colour import SIGNED_LEVELS, to_8_bits
from alexserve.images.formats.reader import ImageFile, Reader, require_bytes
from alexserve.images.formats.tiff_tags import Directory, Tag, longs, replace_directory
from alexserve.images.resizing import crop

# Stop libtiff printing the errors that Pillow also raises. This is not possible if libtiff is linked statically.
with suppress(AttributeError, OSError):
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)  # type: ignore[attr-defined]

_FAX_OPTIONS: Final = (292, 293)
_OLD_JPEG_TABLES: Final = range(512, 522)
_YCBCR: Final = range(529, 533)
_PIXEL_TAGS: Final = (
    *(Tiff.BITSPERSAMPLE, Tiff.SAMPLESPERPIXEL, Tiff.SAMPLEFORMAT, Tiff.EXTRASAMPLES, Tiff.FILLORDER),
    *(Tiff.PHOTOMETRIC_INTERPRETATION, Tiff.COLORMAP, Tiff.COMPRESSION, Tiff.PREDICTOR, Tiff.JPEGTABLES),
    *(ExifTags.Base.Orientation, *_FAX_OPTIONS, *_OLD_JPEG_TABLES, *_YCBCR),
)
_MAX_VALUES: Final = {  # Pillow warns if a tag has more values than it expects
    tag: 4096 if tag == Tiff.JPEGTABLES else TiffTags.lookup(tag).length or 4096 for tag in _PIXEL_TAGS
}
_UNCOMPRESSED, _OLD_JPEG = 1, 6
_BYTE_CODECS: Final = {_UNCOMPRESSED, 5, 8, 32773, 32946, 34925, 50000}  # LZW, Deflate, PackBits, LZMA and Zstandard
_IMAGE_CODECS: Final = {2, 3, 4, _OLD_JPEG, 7, 32771, 32809}  # fax, JPEG and ThunderScan
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_HORIZONTAL_PREDICTOR, _FLOAT_PREDICTOR = 2, 3
_MODES: Final = {0: "L", 1: "L", 2: "RGB", 5: "CMYK"}  # by photometric interpretation
_BLOCK_BYTES: Final = 1 << 20
_MAX_FILE: Final = 4_000_000_000  # the rewritten file has offsets of 32 bits


class TiffReader(Reader):
    """In this class, a segment means a strip or a tile."""

    seconds_per_byte = 1.5e-8

    def read_header(self) -> None:
        self._tags = tags = Directory(self.file)
        self.size = width, height = tags.first(Tiff.IMAGEWIDTH), tags.first(Tiff.IMAGELENGTH)
        self._samples, self._bits = tags.first(Tiff.SAMPLESPERPIXEL, 1), tags.first(Tiff.BITSPERSAMPLE, 1)
        self._format, self._compression = tags.first(Tiff.SAMPLEFORMAT, _UNSIGNED), tags.first(Tiff.COMPRESSION, 1)
        self._photometric = tags.first(Tiff.PHOTOMETRIC_INTERPRETATION)
        self._planes = self._samples if tags.first(Tiff.PLANAR_CONFIGURATION) == 2 else 1
        self._is_tiled = bool(tags.count(Tiff.TILEWIDTH))
        if self._is_tiled:
            self._segment = tags.first(Tiff.TILEWIDTH), tags.first(Tiff.TILELENGTH)
        else:
            self._segment = width, min(height, tags.first(Tiff.ROWSPERSTRIP) or height)
        if min(width, height, self._samples, self._bits, *self._segment) <= 0:
            raise ValueError("its size is missing")
        self._across, self._down = math.ceil(width / self._segment[0]), math.ceil(height / self._segment[1])
        self._row_bytes = math.ceil(self._segment[0] * self._samples // self._planes * self._bits / 8)
        self._rows = self._across * self._down * self._segment[1] if self._is_tiled else height
        self._raw_bytes = self._planes * self._rows * self._row_bytes
        self.coded_bytes = min(self.file.size, self._max_page_bytes())

    @property
    def pixels(self) -> int:
        return self._segment[0] * self._rows

    def _max_page_bytes(self) -> int:
        return min((128 << 20) + 2 * self._raw_bytes, _MAX_FILE)

    def peak_bytes(self) -> float:
        raw_copies = (self._compression != _UNCOMPRESSED) + self._needs_unpacking()
        return 8 * self.pixels + self.coded_bytes + raw_copies * self._raw_bytes

    def seconds(self) -> float:
        return super().seconds() + self._raw_bytes * 4e-9 + self._planes * self._across * self._down * 2e-5

    def inspect(self) -> None:
        if self._format == _SIGNED:
            raise UnreadableImage(SIGNED_LEVELS)
        if self._compression not in _BYTE_CODECS | _IMAGE_CODECS:
            raise UnreadableImage(f"the TIFF's compression (number {self._compression}) cannot be read: use LZW or ZIP")
        self.check_coded_pixels(f"the TIFF's tiles of {self._segment[0]} x {self._segment[1]} cover")
        require_bytes("the TIFF's pixel data", self._raw_bytes, min((128 << 20) + 48 * math.prod(self.size), _MAX_FILE))
        self._locate_segments()

    def _locate_segments(self) -> None:
        tags, needed = self._tags, self._planes * self._across * self._down
        offsets, lengths = (
            (Tiff.TILEOFFSETS, Tiff.TILEBYTECOUNTS)
            if tags.count(Tiff.TILEOFFSETS)
            else (Tiff.STRIPOFFSETS, Tiff.STRIPBYTECOUNTS)
        )
        if (count := max(needed, tags.count(offsets))) > (limit := 16_384 + math.prod(self.size) // 1024):
            raise TooLarge(f"the TIFF has {count:,} strips or tiles, over the limit of {limit:,} for its size")
        if self._planes > 1 and count > needed:
            raise ValueError("it has more strips or tiles than its planes can hold")
        self._segment_tags = {tag: tags.tag(tag, needed).values for tag in (offsets, lengths) if tags.count(tag)}
        if self._compression != _OLD_JPEG:  # old-style JPEG also keeps data outside its segments
            self._offsets = self._segment_tags.get(offsets, np.empty(0)).astype(float)
            self._lengths = self._segment_tags.get(lengths, np.empty(0)).astype(float)
            if len(self._offsets) < needed or self._offsets.max() >= self.file.size:
                raise EOFError("some of its strips or tiles are missing")
            if self._compression == _UNCOMPRESSED:  # writers often get these lengths wrong
                self._lengths = np.full(needed, self._row_bytes * self._segment[1])
            elif len(self._lengths) < needed or not self._lengths.all():
                self._lengths = self.file.size - self._offsets
            ends = np.minimum(self._offsets + self._lengths, self.file.size)
            self.coded_bytes = int(ends.max())
            # Segments may overlap, so their sum is not bounded by the file's size.
            work = max(self.coded_bytes, int((ends - self._offsets).sum()))
            require_bytes("the TIFF's first page", work, self._max_page_bytes())

    def exceeds_pillows_limit(self) -> bool:
        return self.pixels > (Image.MAX_IMAGE_PIXELS or math.inf)

    def load(self) -> Image.Image:
        self.file.copy(0, self.coded_bytes, stream := BytesIO())
        stream.write(bytes(max(0, 8 - stream.tell())))
        if self._compression == _UNCOMPRESSED:
            self._require_whole_rows()
        image = self._from_samples(stream) if self._needs_unpacking() else self._decode_with_pillow(stream)
        if self._tags.count(Tiff.ICCPROFILE):
            image.info["icc_profile"] = self._tags.tag(Tiff.ICCPROFILE).values.tobytes()
        return image

    def _require_whole_rows(self) -> None:
        """Without this check, Pillow would read the directory that we append as if it were pixels."""
        rows = np.minimum(self._segment[1], self.size[1] - np.arange(self._down) * self._segment[1])
        lengths = np.tile(rows.repeat(self._across), self._planes) * self._row_bytes
        if (self._offsets + lengths).max() > self.file.size:
            raise EOFError("it ends within its pixels")

    def _needs_unpacking(self) -> bool:
        """Pillow refuses or misreads floats, separate planes, and deep grey with transparency."""
        if self._photometric not in _MODES or self._compression not in _BYTE_CODECS:
            return False
        if self._format == _FLOAT:
            return self._bits in (16, 32, 64)
        is_plain = self._format == _UNSIGNED and self._bits in (8, 16)
        has_all_colours = self._samples >= len(_MODES[self._photometric])
        return is_plain and has_all_colours and (self._planes > 1 or (self._bits, self._samples) == (16, 2))

    def _decode_with_pillow(self, stream: BytesIO) -> Image.Image:
        tags = {tag: self._tags.tag(tag, limit) for tag, limit in _MAX_VALUES.items() if self._tags.count(tag)}
        tags |= {tag: Tag(TiffTags.LONG, values) for tag, values in self._segment_tags.items()}
        tags[Tiff.PLANAR_CONFIGURATION] = longs(2 if self._planes > 1 else 1)
        if self._is_tiled:
            tags |= {Tiff.TILEWIDTH: longs(self._segment[0]), Tiff.TILELENGTH: longs(self._segment[1])}
        else:
            tags[Tiff.ROWSPERSTRIP] = longs(self._segment[1])
        if self._planes > 1 or self._samples <= Tiff.MAX_SAMPLESPERPIXEL:  # with more, Pillow logs an error
            with suppress(SyntaxError):
                return self._decode(stream, self.size, tags)
        raise UnreadableImage(
            f"this kind of TIFF cannot be read ({self._samples} samples of {self._bits} bits, sample format "
            f"{self._format}, photometric interpretation {self._photometric}): save it as 8- or 16-bit RGB"
        )

    def _decode(self, stream: BytesIO, size: tuple[int, int], tags: dict[int, Tag]) -> Image.Image:
        tags = tags | {Tiff.IMAGEWIDTH: longs(size[0]), Tiff.IMAGELENGTH: longs(size[1])}
        replace_directory(stream, self._tags.order, tags)
        # Pillow loops over uncompressed segments in Python. ImageFile releases the GIL now and then.
        file: Any = ImageFile(stream, 1 << 30) if self._compression == _UNCOMPRESSED else stream
        file.seek(0)
        image = Tiff.TiffImageFile(file)
        image.im = Image.new(image.mode, size, None).im  # preallocating bypasses Pillow's process-wide pixel limit
        image.decodermaxblock = min(_BLOCK_BYTES, self._row_bytes * self._segment[1])
        try:
            image.load()
        except OSError as error:
            raise ValueError("its pixel data cannot be decompressed") from error
        return image

    def _from_samples(self, stream: BytesIO) -> Image.Image:
        mode = _MODES[self._photometric]
        alpha = self._tags.first(Tiff.EXTRASAMPLES, 2) if self._samples > len(mode) and mode != "CMYK" else 0
        mode += {1: "a", 2: "A"}.get(alpha, "")
        if self._samples < len(mode):
            raise ValueError("it has too few samples for its colours")
        width, height = self._segment
        pixels = np.empty((self._rows, width, len(mode)), np.uint8)
        for plane in range(min(self._planes, len(mode))):
            raw, step = self._plane_as_bytes(stream, plane), max(1, _BLOCK_BYTES // self._row_bytes)
            for top in range(0, self._rows, step):
                rows = np.asarray(crop(raw, (0, top, raw.width, min(top + step, self._rows))))
                levels = self._levels(rows)[..., : len(mode)]
                pixels[top : top + step, :, plane : plane + levels.shape[2]] = levels
        if self._photometric == 0:
            np.invert(pixels[..., 0], out=pixels[..., 0])
        if self._is_tiled:
            tiles = pixels.reshape(self._down, self._across, height, width, -1).swapaxes(1, 2)
            pixels = tiles.reshape(self._down * height, self._across * width, -1)
        image = Image.frombytes(mode, self.size, pixels, "raw", mode, pixels.strides[0])
        image = image.convert(mode.upper()) if mode.endswith("a") else image
        self.orientation = self._tags.first(ExifTags.Base.Orientation, 1)
        return image

    def _plane_as_bytes(self, stream: BytesIO, plane: int) -> Image.Image:
        """Describes the segments as 8-bit grey strips, so that libtiff returns their decompressed bytes unchanged."""
        count = self._across * self._down
        own = slice(plane * count, (plane + 1) * count)
        tags = {
            Tiff.BITSPERSAMPLE: longs(8),
            Tiff.PHOTOMETRIC_INTERPRETATION: longs(1),
            Tiff.COMPRESSION: longs(self._compression),
            Tiff.FILLORDER: longs(self._tags.first(Tiff.FILLORDER, 1)),
            Tiff.ROWSPERSTRIP: longs(self._segment[1]),
            Tiff.STRIPOFFSETS: Tag(TiffTags.LONG, self._offsets[own]),
            Tiff.STRIPBYTECOUNTS: Tag(TiffTags.LONG, np.minimum(self._lengths[own], self.file.size)),
        }
        return self._decode(stream, (self._row_bytes, self._rows), tags)

    def _levels(self, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Rows of bytes -> [rows, pixels, samples] of 8 bits."""
        size, order, shape = self._bits // 8, self._tags.order, (len(rows), -1, self._samples // self._planes)
        predictor = self._tags.first(Tiff.PREDICTOR) if self._compression not in (_UNCOMPRESSED, 32773) else 1
        if predictor == _FLOAT_PREDICTOR:  # byte-wise differences, with each row's most significant bytes first
            by_significance = rows.reshape(shape).cumsum(1, np.uint8).reshape(len(rows), size, -1)
            rows, order = np.ascontiguousarray(by_significance.swapaxes(1, 2)).reshape(len(rows), -1), ">"
        samples = rows.view(f"{order}u{size}").astype(f"u{size}").reshape(shape)
        if predictor == _HORIZONTAL_PREDICTOR:
            samples = samples.cumsum(1, samples.dtype)
        if self._format == _FLOAT:
            return to_8_bits(samples.view(f"f{size}")[..., : len(_MODES[self._photometric]) + 1], 0, 1)
        return np.asarray(samples >> (self._bits - 8), np.uint8)
