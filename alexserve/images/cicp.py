"""Converts wide-gamut and HDR colour to sRGB, for files that give CICP codes (ITU-T H.273) and no ICC profile."""

from collections.abc import Callable
from functools import cache
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_Floats = NDArray[np.floating[Any]]

_D65: Final = (0.3127, 0.3290)
_P3: Final = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_BT709, _PQ, _HLG = 1, 16, 18
_PRIMARIES: Final = {  # the chromaticities of red, green, blue and white
    _BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060), _D65),
    4: ((0.670, 0.330), (0.210, 0.710), (0.140, 0.080), (0.310, 0.316)),  # NTSC of 1953
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049), (0.310, 0.316)),  # film
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), _D65),  # BT.2020
    10: ((1, 0), (0, 1), (0, 0), (1 / 3, 1 / 3)),  # XYZ
    11: (*_P3, (0.314, 0.351)),  # DCI-P3
    12: (*_P3, _D65),  # Display P3
}
_BRADFORD: Final = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_WHITE_NITS: Final = 203  # HDR's reference white, by ITU-R BT.2408
_NEARLY_WHITE: Final = 1.1  # rounding and compression can push white this high
_HLG_PEAK_NITS: Final = 1000
_BLOCK_PIXELS: Final = 1 << 16
_STEPS: Final = 1 << 14


def _srgb(signal: _Floats) -> _Floats:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _pq(signal: _Floats) -> _Floats:
    power = signal ** (32 / 2523)
    light: _Floats = (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    return light * 10_000 / _WHITE_NITS


def _hlg(signal: _Floats) -> _Floats:
    """Returns scene light. `CicpTransform` then applies the display's gamma, which depends on luminance."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


_TO_LINEAR: Final[dict[int, Callable[[_Floats], _Floats]]] = {
    **dict.fromkeys((1, 6, 13, 14, 15), _srgb),  # browsers treat the video transfer curves as sRGB
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    _PQ: _pq,
    17: lambda signal: signal**2.6 * 52.37 / 48,
    _HLG: _hlg,
}


class Cicp(NamedTuple):
    """Codes that are not in the tables above are unspecified or close to sRGB, and are treated as sRGB."""

    primaries: int
    transfer: int
    full_range: bool = True

    def is_known(self) -> bool:
        return self.primaries in _PRIMARIES and self.transfer in _TO_LINEAR

    def is_srgb(self) -> bool:
        has_srgb_primaries = self.primaries == _BT709 or self.primaries not in _PRIMARIES
        return has_srgb_primaries and _TO_LINEAR.get(self.transfer, _srgb) is _srgb and self.full_range


class CicpTransform:
    """Converts to sRGB. HDR highlights are tone-mapped only as much as needed for the peak brightness of `sample`."""

    def __init__(self, cicp: Cicp, sample: Image.Image) -> None:
        levels = np.arange(256)
        signal = levels / 255 if cicp.full_range else np.clip((levels - 16) / 219, 0, 1)
        self._is_hlg = cicp.transfer == _HLG
        self._to_linear = _TO_LINEAR.get(cicp.transfer, _srgb)(signal).astype(np.float32)
        self._to_srgb, self._luminance = _matrices(cicp.primaries if cicp.primaries in _PRIMARIES else _BT709)
        self._peak = 1.0
        if cicp.transfer in (_PQ, _HLG):
            brightest = self._light(np.asarray(sample.convert("RGB")).reshape(-1, 3)).max(0)
            self._peak = float(np.percentile(brightest, 99))

    def apply(self, image: Image.Image) -> Image.Image:
        pixels = np.array(image.convert("RGB"))
        for block in np.array_split(pixels.reshape(-1, 3), pixels.size // (3 * _BLOCK_PIXELS) + 1):
            light = self._light(block)
            if self._peak > _NEARLY_WHITE:  # extended Reinhard, which maps the peak to white
                brightest = light.max(0)
                light *= (1 + brightest / self._peak**2) / (1 + brightest)
            block[:] = _srgb_levels().take((light.clip(0, 1) * _STEPS + 0.5).astype(np.intp)).T
        return Image.fromarray(pixels)

    def _light(self, pixels: NDArray[np.uint8]) -> _Floats:
        """[pixels, 3] -> [3, pixels] of linear sRGB. Uses einsum because matmul would start BLAS threads."""
        light: _Floats = self._to_linear.take(pixels.T)
        if self._is_hlg:
            light *= np.einsum("c,cp->p", self._luminance, light) ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS)
        converted: _Floats = np.einsum("oc,cp->op", self._to_srgb, light)
        return converted


@cache
def _srgb_levels() -> NDArray[np.uint8]:
    """A lookup table from quantised linear light to the nearest 8-bit sRGB level."""
    return np.searchsorted(_srgb(np.arange(0.5, 255) / 255), np.arange(_STEPS + 1) / _STEPS).astype(np.uint8)


@cache
def _matrices(primaries: int) -> tuple[_Floats, _Floats]:
    """The matrix from linear RGB in these primaries to linear sRGB (white-adapted), and the luminance weights."""
    source, target = _to_xyz(primaries), _to_xyz(_BT709)
    gains = (_BRADFORD @ target.sum(1)) / (_BRADFORD @ source.sum(1))
    to_srgb = np.linalg.solve(_BRADFORD @ target, gains[:, None] * _BRADFORD @ source)
    return to_srgb.astype(np.float32), source[1].astype(np.float32)


def _to_xyz(primaries: int) -> _Floats:
    xyz = np.array([(x, y, 1 - x - y) for x, y in _PRIMARIES[primaries]]).T
    matrix: _Floats = xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3] / xyz[1, 3])
    return matrix
