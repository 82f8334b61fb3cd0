"""The random changes that make a few thousand pictures go further."""

from typing import Final

import torch
from torch import Tensor
from torchvision.transforms import v2

from alexserve.model.geometry import CROP_SIZE

_SMALLEST_AREA: Final = 0.3
_LIGHTING_RANGE: Final = 0.25


class Augmentation:
    def __init__(self, classes: int) -> None:
        self._crop = v2.Compose([v2.RandomResizedCrop(CROP_SIZE, (_SMALLEST_AREA, 1)), v2.RandomHorizontalFlip()])
        self._cut_mix = v2.RandomApply([v2.CutMix(num_classes=classes)], p=0.5)

    def __call__(self, pictures: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [N, 3, 256, 256] and classes -> float crops from 0 to 255, and classes or mixtures of them."""
        # Stacking as [N, H, W, 3] keeps the batch channels-last, which the convolutions run fastest on.
        crops = torch.stack([self._crop(picture).permute(1, 2, 0) for picture in pictures]).permute(0, 3, 1, 2)
        crops, targets = self._cut_mix(crops, targets)
        gain, lift = _LIGHTING_RANGE * (2 * torch.rand(2, len(crops), 1, 1, 1, device=crops.device) - 1)
        return crops.float().mul_(1 + gain).add_(64 * lift).clamp_(0, 255), targets
