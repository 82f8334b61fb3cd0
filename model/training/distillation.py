"""Feature distillation: the last convolution must also predict a vision transformer's features at each position.

The teacher runs once per image. Its feature map is then cropped and mixed in the same way as the image, which costs
little and gives a much richer training signal than one label.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from alexserve.datasets.decoded import stack_on_disk
from alexserve.errors import UnusableModel, one_line
from alexserve.images.preprocessing import IMAGE_SIZE, Preprocessing
from alexserve.model.network import normalise
from alexserve.model.training.augmentation import Views
from alexserve.model.training.distributed import DistributedContext

log = logging.getLogger(__name__)

_BATCH_SIZE: Final = 16


def teacher_maps(name: str, images: np.ndarray, context: DistributedContext, cache: Path | None) -> np.ndarray:
    """The teacher's float16 feature maps, [images, side, side, width], with the dataset's mean subtracted."""
    try:
        teacher, size = _load_teacher(name)
    except Exception as error:  # the hub, the connection and timm each raise their own types
        raise UnusableModel(f"cannot use {name} as a teacher: {one_line(error)}") from error
    teacher.to(context.device)
    preprocessing = Preprocessing(mean=teacher.pretrained_cfg["mean"], std=teacher.pretrained_cfg["std"])

    @torch.no_grad()
    def compute_maps() -> Iterator[np.ndarray]:
        starts = range(0, len(images), _BATCH_SIZE)
        for start in tqdm(starts, "Running the teacher", leave=False, disable=None if context.is_main else True):
            pixels = torch.from_numpy(images[start : start + _BATCH_SIZE]).to(context.device).permute(0, 3, 1, 2)
            pixels = nn.functional.interpolate(normalise(pixels, preprocessing), size, mode="bilinear")
            with context.mixed_precision():
                maps = _last_map(teacher, pixels)
            yield from maps.permute(0, 2, 3, 1).half().cpu().numpy()

    log.info("Computing teacher features with %s", name)
    maps = stack_on_disk(compute_maps(), cache)
    assert maps is not None
    maps -= np.mean(context.gather(maps.mean(axis=(0, 1, 2), dtype=np.float64)), axis=0).astype(np.float16)
    return maps


def _load_teacher(name: str) -> tuple[Any, Sequence[int]]:
    """Return the teacher and its input size: close to our image size if it supports that, or else its native size."""
    import timm

    teacher: Any
    try:
        teacher = timm.create_model(name, pretrained=True, dynamic_img_size=True).eval()
        size = [IMAGE_SIZE // patch * patch for patch in teacher.patch_embed.patch_size]
        _last_map(teacher, torch.zeros(1, 3, *size))
    except (AssertionError, AttributeError, RuntimeError, TypeError):  # each model family raises a different type
        teacher = timm.create_model(name, pretrained=True).eval()
        size = teacher.pretrained_cfg["input_size"][1:]
        _last_map(teacher, torch.zeros(1, 3, *size))
    return teacher, size


@torch.no_grad()
def _last_map(teacher: Any, pixels: Tensor) -> Tensor:
    """[N, width, side, side]"""
    maps: list[Tensor] = teacher.forward_intermediates(pixels, indices=1, norm=True, intermediates_only=True)
    return maps[-1]


class DistillationHead(nn.Module):
    """Projects the student's feature map to the teacher's width. It is discarded after training."""

    def __init__(self, student_width: int, teacher_width: int) -> None:
        super().__init__()
        self.translate = nn.Sequential(nn.ReLU(), nn.Conv2d(student_width, teacher_width, 1))  # a key in stored runs

    @torch.no_grad()
    def scale_down_weights(self) -> None:
        """For fine-tuning. The loss ignores scale, so small weights adapt during the warm-up, even at a low rate."""
        for parameter in self.parameters():
            parameter.mul_(0.01)

    def forward(self, student: Tensor, teacher: Tensor, views: Views) -> Tensor:
        """The mean cosine distance."""
        predicted = self.translate(student)
        target = views.of(teacher.to(predicted.dtype), predicted.shape[-1])
        return 1 - nn.functional.cosine_similarity(predicted, target).mean()
