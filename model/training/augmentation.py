"""Data augmentation, applied to whole batches on the training device."""

import math
from dataclasses import dataclass
from typing import Final

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, interpolate

from alexserve.images.preprocessing import CROP_SIZE, IMAGE_SIZE, Preprocessing
from alexserve.model.training.data import ColourStatistics
from alexserve.model.training.distributed import DistributedContext
from alexserve.model.training.recipe import Augmentation

_LOG_ASPECT_RANGE: Final = math.log(4 / 3)
_MAX_SHIFT: Final = IMAGE_SIZE - CROP_SIZE
_MAX_SHRINKING_ON_CUDA: Final = 32
"""CUDA's antialiasing keeps its filter in shared memory, and refuses one that does not fit."""


@dataclass(frozen=True)
class Views:
    """The region of each image that a step sees. Coordinates are fractions of a side, so they fit any resolution."""

    starts: Tensor
    """[N, 2]: top and left."""
    lengths: Tensor
    """[N, 2]: height and width. A mirrored view has a negative width."""
    patch: tuple[float, float, float] = (0, 0, 0)
    """CutMix: the top, left and side of a square that each view takes from the previous one in the batch."""
    shrunk: bool = False
    """ResizeMix: that square holds the whole previous view, scaled down."""

    def of(self, maps: Tensor, size: int, gain: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
        """[N, S, S, channels] -> [N, channels, size, size], channels last, times `gain` plus `offset`.

        Each axis is cropped, scaled and mirrored in one operation on the batch. On a CPU, grid_sample is slower.
        """
        (rows, columns), (row_weights, column_weights) = self._bilinear_sources(maps.shape[1], size, maps.dtype)
        lines = _blend_lines(_blend_lines(maps, rows, row_weights).transpose(1, 2), columns, column_weights)
        if gain is not None and offset is not None:  # repeated along a line, as three values at a time are slow
            gain, offset = torch.stack([gain, offset]).to(maps.dtype).repeat(1, 1, size)[:, :, None]
            lines.flatten(2).mul_(gain).add_(offset)
        views = lines.transpose(1, 2).contiguous()
        top, left, patch_side = self.patch
        patch = views[:, *(slice(round(edge * size), round((edge + patch_side) * size)) for edge in (top, left))]
        source = patch
        if self.shrunk and patch.numel():
            whole = views.permute(0, 3, 1, 2).float()  # a CPU cannot antialias bfloat16
            if size > _MAX_SHRINKING_ON_CUDA * min(patch.shape[1:3]):
                whole = whole.cpu()
            source = interpolate(whole, patch.shape[1:3], mode="bilinear", antialias=True).permute(0, 2, 3, 1)
        patch.copy_(source.roll(1, 0))
        return views.permute(0, 3, 1, 2)

    def mixed(self, targets: Tensor) -> Tensor:
        return targets.lerp(targets.roll(1, 0), self.patch[2] ** 2)

    def _bilinear_sources(self, side: int, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The two source lines of each line of a view, and their bilinear weights. Both are [2 axes, N, size, 2]."""
        centres = (torch.arange(size, device=self.starts.device) + 0.5) / size
        positions = side * (self.starts.T[..., None] + self.lengths.T[..., None] * centres) - 0.5
        positions = positions.contiguous().clamp_(0, side - 1)
        before = positions.floor().clamp_(max=side - 2)
        weights = torch.stack([1 - (positions - before), positions - before], -1)
        return torch.stack([before, before + 1], -1).long(), weights.to(dtype)


def _blend_lines(maps: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """[N, lines, ...] -> [N, size, ...]. Each new line is the weighted sum of its two `sources`."""
    count, lines, *line_shape = maps.shape
    sources = sources + lines * torch.arange(count, device=maps.device)[:, None, None]
    table = maps.reshape(count * lines, -1)
    blended = embedding_bag(sources.view(-1, 2), table, mode="sum", per_sample_weights=weights.view(-1, 2))
    return blended.view(count, -1, *line_shape)


class Augmenter:
    def __init__(
        self, recipe: Augmentation, preprocessing: Preprocessing, colours: ColourStatistics, context: DistributedContext
    ) -> None:
        self._recipe, self._device, self._dtype = recipe, context.device, context.dtype
        self._mean, self._std = 255 * torch.tensor([preprocessing.mean, preprocessing.std], device=context.device)
        self._components = 255 * torch.tensor(colours.components, dtype=torch.float32, device=context.device)

    def __call__(self, images: Tensor) -> tuple[Tensor, Views]:
        """uint8 [N, 256, 256, 3] -> normalised crops, and the regions that they came from."""
        count, recipe = len(images), self._recipe
        starts, lengths = self._crop_boxes(count)
        if recipe.mirrors:
            mirrored = self._uniform(count) < 0.5
            starts[:, 1] += mirrored * lengths[:, 1]
            lengths[:, 1] *= 1 - 2 * mirrored.float()
        draw = float(torch.rand(()))
        patch = _random_patch() if draw < recipe.cutmix + recipe.resizemix else (0, 0, 0)
        views = Views(starts, lengths, patch, shrunk=draw >= recipe.cutmix)
        contrast, brightness = recipe.lighting * (2 * self._uniform(2, count, 1) - 1)
        tint = recipe.pca_colour * torch.randn(count, 3, device=self._device) @ self._components
        gain, offset = (1 + contrast) / self._std, (64 * brightness + tint - self._mean) / self._std
        return views.of(images.to(self._dtype), CROP_SIZE, gain, offset), views

    def _crop_boxes(self, count: int) -> tuple[Tensor, Tensor]:
        if self._recipe.crops == "resized":
            area = 1 - (1 - self._recipe.smallest_area) * self._uniform(count, 1)
            log_aspect = _LOG_ASPECT_RANGE * (2 * self._uniform(count, 1) - 1)
            lengths = (area * torch.cat([log_aspect, -log_aspect], 1).exp()).sqrt().clamp(max=1)
            return (1 - lengths) * self._uniform(count, 2), lengths
        low, high = (0, _MAX_SHIFT) if self._recipe.crops == "shifted" else (_MAX_SHIFT // 2, _MAX_SHIFT // 2)
        starts = torch.randint(low, high + 1, (count, 2), device=self._device) / IMAGE_SIZE
        return starts, torch.full_like(starts, CROP_SIZE / IMAGE_SIZE)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self._device)


def _random_patch() -> tuple[float, float, float]:
    area, down, across = torch.rand(3).tolist()
    side = math.sqrt(area / 2)
    return down * (1 - side), across * (1 - side), side
