"""Parses the boxes of a HEIC or AVIF file to find all its images. Pillow only gives the size of the final one."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from alexserve.images.formats.reader import ImageFile


class IsoBox(NamedTuple):
    kind: bytes
    start: int
    """The offset of the content, after the box header."""
    end: int


@dataclass
class Item:
    """An image, a tile, a block of metadata, or the first frame of a track."""

    kind: bytes = b""
    kind_at: int = 0
    size: tuple[int, int] = (0, 0)
    nclx: bytes = b""
    has_large_samples: bool = False
    """More than 8 bits per sample, or less chroma subsampling than 4:2:0."""
    extents: list[tuple[int, int]] = field(default_factory=list)
    """The start and length of each piece of its data."""
    inputs: list["Item"] = field(default_factory=list, repr=False)
    """The tiles or layers that it is made of, and its alpha plane."""


class Fields:
    """Reads a box's big-endian numbers in turn."""

    def __init__(self, file: ImageFile, box: IsoBox) -> None:
        self._file, self._data, self.position = file, file.at(box.start, box.end - box.start), 0

    def take(self, size: int) -> int:
        self._file.count_parts()
        self.position += size
        if self.position > len(self._data):
            raise EOFError("a box ends early")
        return int.from_bytes(self._data[self.position - size : self.position])

    def version_and_flags(self) -> tuple[int, int]:
        return divmod(self.take(4), 1 << 24)


class Container:
    def __init__(self, file: ImageFile) -> None:
        self._file = file
        self.items: defaultdict[int, Item] = defaultdict(Item)
        self.tracks: list[Item] = []
        self.primary: Item | None = None
        self.end = 0
        """The end offset of the last box that a decoder needs."""
        for box in self._boxes(0, file.size):
            if box.kind in (b"meta", b"moov", b"mdat"):
                self.end = box.end
            if box.kind == b"meta":
                self._read_items({child.kind: child for child in self._boxes(box.start + 4, box.end)})
            elif box.kind == b"moov":
                self.tracks += [track for child in self._children(box, b"trak") for track in self._first_frame(child)]

    def _boxes(self, position: int, end: int) -> Iterator[IsoBox]:
        while position + 8 <= end:
            size, kind, long_size = struct.unpack(">I4sQ", self._file.at(position, 16).ljust(16))
            start, size = (position + 16, long_size) if size == 1 else (position + 8, size or end - position)
            if position + size < start:
                return
            yield IsoBox(kind, start, min(position + size, end))
            position += size

    def _children(self, box: IsoBox, *path: bytes) -> Iterator[IsoBox]:
        for child in self._boxes(box.start, box.end):
            if child.kind == path[0]:
                yield from self._children(child, *path[1:]) if path[1:] else [child]

    def _read_items(self, boxes: dict[bytes, IsoBox]) -> None:
        if not boxes.keys() >= {b"pitm", b"iinf", b"iloc", b"iprp"}:
            return
        fields = Fields(self._file, boxes[b"pitm"])
        self.primary = self.items[fields.take(4 if fields.version_and_flags()[0] else 2)]
        self._read_kinds(boxes[b"iinf"])
        self._read_extents(boxes[b"iloc"], boxes[b"idat"].start if b"idat" in boxes else 0)
        self._read_properties(boxes[b"iprp"])
        if b"iref" in boxes:
            self._read_references(boxes[b"iref"])

    def _read_kinds(self, iinf: IsoBox) -> None:
        for box in self._boxes(iinf.start + (8 if self._file.at(iinf.start, 1)[0] else 6), iinf.end):
            fields = Fields(self._file, box)
            item = self.items[fields.take(4 if fields.version_and_flags()[0] > 2 else 2)]
            item.kind_at = box.start + fields.position + 2
            item.kind = self._file.at(item.kind_at, 4)

    def _read_extents(self, iloc: IsoBox, idat_start: int) -> None:
        fields = Fields(self._file, iloc)
        version, _ = fields.version_and_flags()
        (offset_size, length_size), (base_size, index_size) = divmod(fields.take(1), 16), divmod(fields.take(1), 16)
        id_size = 4 if version == 2 else 2
        for _ in range(fields.take(id_size)):
            item = self.items[fields.take(id_size)]
            origin = idat_start if version and fields.take(2) & 15 == 1 else 0
            fields.take(2)
            origin += fields.take(base_size)
            for _ in range(fields.take(2)):
                fields.take(index_size if version else 0)
                item.extents.append((origin + fields.take(offset_size), fields.take(length_size)))

    def _read_properties(self, iprp: IsoBox) -> None:
        properties = [box for ipco in self._children(iprp, b"ipco") for box in self._boxes(ipco.start, ipco.end)]
        for ipma in self._children(iprp, b"ipma"):
            fields = Fields(self._file, ipma)
            version, flags = fields.version_and_flags()
            for _ in range(fields.take(4)):
                item = self.items[fields.take(4 if version else 2)]
                for _ in range(fields.take(1)):
                    if number := fields.take(2) & 0x7FFF if flags & 1 else fields.take(1) & 0x7F:
                        self._apply(properties[number - 1], item)

    def _apply(self, box: IsoBox, item: Item) -> None:
        if box.kind == b"ispe" and not any(item.size):
            item.size = struct.unpack(">4xII", self._file.at(box.start, 12))
        elif box.kind == b"colr" and (content := self._file.at(box.start, 11)).startswith(b"nclx"):
            item.nclx = content[4:]
        elif box.kind == b"av1C":
            item.has_large_samples = self._file.at(box.start + 2, 1)[0] & 0x4C != 0x0C
        elif box.kind == b"hvcC":
            chroma_format, extra_bits = self._file.at(box.start + 16, 2)
            item.has_large_samples = chroma_format & 3 > 1 or extra_bits & 7 > 0

    def _read_references(self, iref: IsoBox) -> None:
        id_size = 4 if self._file.at(iref.start, 1)[0] else 2
        for box in self._boxes(iref.start + 4, iref.end):
            if box.kind in (b"dimg", b"auxl"):
                fields = Fields(self._file, box)
                item = self.items[fields.take(id_size)]
                for other in [self.items[fields.take(id_size)] for _ in range(fields.take(2))]:
                    whole, part = (item, other) if box.kind == b"dimg" else (other, item)
                    whole.inputs.append(part)

    def _first_frame(self, trak: IsoBox) -> Iterator[Item]:
        """Yields nothing for a track that is not AV1, since those are never decoded."""
        for stbl in self._children(trak, b"mdia", b"minf", b"stbl"):
            tables = {box.kind: box.start for box in self._boxes(stbl.start, stbl.end)}
            description = self._file.at(tables[b"stsd"], 1024)
            if b"av01" not in description:
                continue
            width, height = struct.unpack(">H2xH2x", self._file.at(next(self._children(trak, b"tkhd")).end - 8, 8))
            offsets, offset_size = (tables[b"co64"], 8) if b"co64" in tables else (tables[b"stco"], 4)
            start = self._file.at(offsets + 8, offset_size)
            same_length, first_length = struct.unpack(">4xI4xI", self._file.at(tables[b"stsz"], 16))
            nclx = description.partition(b"colrnclx")[2][:7]
            extent = int.from_bytes(start), same_length or first_length
            yield Item(b"av01", size=(width, height), nclx=nclx, extents=[extent])
