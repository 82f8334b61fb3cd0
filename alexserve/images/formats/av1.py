"""Counts the pixels that an AV1 stream really codes. libavif decodes them all, whatever size the file declares."""

from typing import Final

from alexserve.images.formats.reader import ImageFile

_SEQUENCE_HEADER: Final = 1
_FRAMES: Final = (3, 6)


def coded_pixels(file: ImageFile, extents: list[tuple[int, int]]) -> int:
    position, end, per_frame, total = 0, sum(length for _, length in extents), 0, 0
    while position < end:
        bits = _Bits(_read(file, extents, position, 512))
        _, kind, has_extension, has_length, _ = map(bits.take, (1, 4, 1, 1, 1))
        bits.take(8 * has_extension)
        length = bits.leb128() if has_length else end
        position += bits.position // 8 + length
        if kind == _SEQUENCE_HEADER:
            per_frame = _largest_frame(bits, file)
        elif kind in _FRAMES:
            total += per_frame
    return total


def _read(file: ImageFile, extents: list[tuple[int, int]], position: int, wanted: int) -> bytes:
    data = b""
    for start, length in extents:
        file.count_parts()
        if position < length and len(data) < wanted:
            data += file.at(start + position, min(length - position, wanted - len(data)))
        position = max(0, position - length)
    return data


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._number, self._length, self.position = int.from_bytes(data), 8 * len(data), 0

    def take(self, count: int) -> int:
        self.position += count
        if self.position > self._length:
            raise EOFError("its AV1 data ends early")
        return self._number >> (self._length - self.position) & ((1 << count) - 1)

    def leb128(self) -> int:
        value = 0
        for shift in range(0, 56, 7):
            value |= ((byte := self.take(8)) & 127) << shift
            if byte < 128:
                break
        return value


def _largest_frame(bits: _Bits, file: ImageFile) -> int:
    """The maximum frame area, read from a sequence header (AV1 specification, section 5.5)."""
    bits.take(4)
    if bits.take(1):  # the reduced header of a still image
        bits.take(5)
    else:
        _skip_operating_points(bits, file)
    width_bits, height_bits = bits.take(4) + 1, bits.take(4) + 1
    return (bits.take(width_bits) + 1) * (bits.take(height_bits) + 1)


def _skip_operating_points(bits: _Bits, file: ImageFile) -> None:
    delay_bits = 0
    if bits.take(1):  # timing
        bits.take(64)
        if bits.take(1):  # ticks per frame, as a variable-length code
            bits.take(next((zeros for zeros in range(32) if bits.take(1)), 0))
        if bits.take(1):  # a decoder model
            delay_bits = bits.take(5) + 1
            bits.take(42)
    has_display_delay = bits.take(1)
    for _ in range(bits.take(5) + 1):
        file.count_parts()
        bits.take(12)
        if bits.take(5) > 7:  # these levels have a tier
            bits.take(1)
        if delay_bits and bits.take(1):
            bits.take(2 * delay_bits + 1)
        if has_display_delay and bits.take(1):
            bits.take(4)
