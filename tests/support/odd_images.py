"""Files that no ordinary encoder writes."""

import struct
import zlib
from io import BytesIO

import numpy as np
import tifffile
from PIL import Image

from tests.support.images import encoded, photo, scene

END = b"\xff\xd9"


def png_chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def png_with(*chunks, image=None):
    plain = encoded(image or scene())
    return plain[:33] + b"".join(chunks) + plain[33:]


def jpeg_with(segments, file=None):
    file = file or photo()
    return file[:2] + segments + file[2:]


def jpeg_with_scans(count, side=2000):
    """Its last scan, over and over."""
    file = encoded(Image.new("L", (side, side)), "JPEG", progressive=True)
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * count + END


def webp_with(chunks, beyond=0):
    """`beyond` is the number of bytes of the last chunk that are yet to be appended."""
    body = encoded(scene(), "WEBP", lossless=True, xmp=b"<x/>")[8:] + chunks
    return b"RIFF" + struct.pack("<I", len(body) + beyond) + body


def tiff_of(samples, **options):
    tifffile.imwrite(file := BytesIO(), samples, **options)
    return file.getvalue()


def tiff_by_tags(width, height, tags, data=b""):
    """8-bit grey, with `data` at offset 8. `tags` gives each further tag's numbers."""
    entries, tags = b"", {256: [width], 257: [height], 258: [8], 262: [1], **tags}
    for tag, numbers in sorted(tags.items()):
        entries += struct.pack("<HHII", tag, 4, len(numbers), numbers[0] if len(numbers) == 1 else 8 + len(data))
        data += np.array(numbers, "<u4").tobytes() if len(numbers) > 1 else b""
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def tiff_with_tile(side):
    data = zlib.compress(bytes(1 << 20))
    return tiff_by_tags(16, 16, {259: [8], 322: [side], 323: [side], 324: [8], 325: [len(data)]}, data)


def tiff_with_strips(count, height):
    return tiff_by_tags(1, height, {273: np.full(count, 8), 278: [1], 279: np.ones(count)}, b"\0\0")


def bmp_with_runs(width, height, runs):
    header = struct.pack("<IiiHHIIiiII", 40, width, height, 1, 8, 1, len(runs), 0, 0, 2, 0)
    return b"BM" + struct.pack("<I4xI", 62 + len(runs), 62) + header + b"\0\0\0\0\0\0\xff\0" + runs


def declaring(file, size, in_place_of):
    """A HEIC or AVIF whose `ispe` box gives another size than it did."""
    old, new = (b"ispe" + struct.pack(">4xII", *each) for each in (in_place_of, size))
    assert old in file
    return file.replace(old, new)


def with_nclx(file, primaries, transfer):
    start = file.index(b"colrnclx") + 8
    return file[:start] + struct.pack(">HH", primaries, transfer) + file[start + 4 :]
