"""Reads and rewrites the first tag directory (IFD) of a TIFF file. EXIF has the same layout.

Pillow's own parser loads every tag however large, warns about damage, and cannot read a big-endian BigTIFF.
"""

import struct
from collections.abc import Mapping
from io import BytesIO
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, TiffTags

from alexserve.errors import TooLarge
from alexserve.images.formats.reader import ImageFile

_MAX_TAGS: Final = 4096  # as in libtiff
_NUMBERS: Final = {1: "u1", 3: "u2", 4: "u4", 5: "u4", 6: "i1", 7: "u1", 8: "i2", 9: "i4", 13: "u4", 16: "u8"}


class Tag(NamedTuple):
    type: int
    values: NDArray[Any]
    """A rational is stored as two values."""


class Directory:
    """Reads a tag's values only when they are asked for."""

    def __init__(self, file: ImageFile) -> None:
        head = file.at(0, 16)
        self._file, self.order = file, {b"II": "<", b"MM": ">"}[head[:2]]
        big = 43 in head[2:4]
        self._offset = struct.Struct(self.order + ("Q" if big else "I"))
        counter = struct.Struct(self.order + ("Q" if big else "H"))
        entry = struct.Struct(self.order + ("HHQ8s" if big else "HHI4s"))
        (start,) = self._offset.unpack_from(head, self._offset.size)
        (count,) = counter.unpack(file.at(start, counter.size))
        if count > _MAX_TAGS:
            raise TooLarge(f"the TIFF file has {count:,} tags, over the limit of {_MAX_TAGS:,}")
        file.count_parts(count // 8)
        table = file.at(start + counter.size, count * entry.size)
        entries = list(entry.iter_unpack(table[: len(table) - len(table) % entry.size]))
        self._entries = {tag: rest for tag, *rest in reversed(entries) if rest[0] in _NUMBERS and rest[1]}

    def count(self, tag: int) -> int:
        return int(self._entries[tag][1]) if tag in self._entries else 0

    def tag(self, tag: int, limit: int | None = None) -> Tag:
        kind, count, data = self._entries[tag]
        number = np.dtype(self.order + _NUMBERS[kind])
        per_value = 2 if kind == TiffTags.RATIONAL else 1
        wanted = min(count, limit or count) * per_value
        if count * per_value * number.itemsize > len(data):
            data = self._file.at(self._offset.unpack(data)[0], wanted * number.itemsize)
        return Tag(kind, np.frombuffer(data, number, min(wanted, len(data) // number.itemsize)))

    def first(self, tag: int, default: int = 0) -> int:
        return int(self.tag(tag, 1).values[0]) if tag in self._entries else default


def longs(*values: int) -> Tag:
    return Tag(TiffTags.LONG, np.array(values, np.uint32))


def replace_directory(file: BytesIO, order: str, tags: Mapping[int, Tag]) -> None:
    """Appends `tags` to a TIFF file, and rewrites its header as a classic TIFF with that as its only directory."""
    start = file.seek(0, 2)
    table, overflow = struct.pack(order + "H", len(tags)), b""
    for tag, (kind, values) in sorted(tags.items()):
        kind = TiffTags.LONG if kind == TiffTags.LONG8 else kind
        data = values.astype(order + _NUMBERS[kind]).tobytes()
        if len(data) > 4:
            data, overflow = struct.pack(order + "I", start + 6 + 12 * len(tags) + len(overflow)), overflow + data
        table += struct.pack(order + "HHI4s", tag, kind, len(values) // (2 if kind == TiffTags.RATIONAL else 1), data)
    file.write(table + bytes(4) + overflow)
    file.seek(0)
    file.write(struct.pack(order + "2sHI", b"II" if order == "<" else b"MM", 42, start))
    file.seek(0)


def exif_orientation(exif: bytes) -> int:
    """Returns 1 (no rotation) if the EXIF is missing or damaged, as viewers do."""
    if not (exif := exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")):
        return 1
    try:
        return Directory(ImageFile(BytesIO(exif))).first(ExifTags.Base.Orientation, 1)
    except (LookupError, struct.error, TooLarge):
        return 1
