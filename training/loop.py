"""Training from scratch: AdamW under a one-cycle schedule."""

import logging
import math
from collections.abc import Iterator
from typing import Final

import torch
from pydantic import JsonValue
from torch import Tensor
from torchvision.transforms.v2.functional import center_crop
from tqdm import tqdm

from alexserve.model.architecture import Architecture
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.dataset import Dataset, fingerprint
from alexserve.model.errors import UnusableData
from alexserve.model.geometry import CROP_SIZE
from alexserve.model.manifest import Preprocessing
from alexserve.model.network import AlexNet, normalise
from alexserve.training.augmentation import Augmentation

log = logging.getLogger(__name__)

_BATCH_SIZE: Final = 64
_WEIGHT_DECAY: Final = 0.05
_PEAK_RATE: Final = 2e-3
_PEAK_RATE_WITHOUT_BATCH_NORM: Final = 2e-4


class _Batches:
    """A data set as tensors on the training device."""

    def __init__(self, dataset: Dataset, labels: tuple[str, ...], device: torch.device) -> None:
        index_of = {label: index for index, label in enumerate(labels)}
        self._pictures = torch.from_numpy(dataset.pictures)
        self._targets = torch.tensor([index_of[label] for label in dataset.labels])
        self._device = device
        self.size = len(dataset.labels)
        self.count = math.ceil(self.size / _BATCH_SIZE)

    def shuffled(self) -> Iterator[tuple[Tensor, Tensor]]:
        # Even parts, so that batch norm never sees a last batch of one or two.
        for picked in torch.randperm(self.size).tensor_split(self.count):
            yield self._pictures[picked].to(self._device).permute(0, 3, 1, 2), self._targets[picked].to(self._device)


def train(training: Dataset, held_out: Dataset, architecture: Architecture, epochs: int, seed: int) -> Checkpoint:
    """Held-out pictures only report progress: the weights kept are the last epoch's."""
    labels = _labels(training, held_out)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    log.info("Training on %s: %d pictures, %d classes", device, len(training.labels), len(labels))
    torch.manual_seed(seed)
    network = AlexNet(architecture, len(labels)).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    preprocessing, augment = Preprocessing(), Augmentation(len(labels))
    batches, held_out_batches = _Batches(training, labels, device), _Batches(held_out, labels, device)
    rate = _PEAK_RATE if architecture.batch_norm else _PEAK_RATE_WITHOUT_BATCH_NORM
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * batches.count)
    mixed_precision = torch.autocast(device.type, torch.bfloat16, enabled=_has_fast_bfloat16(device))

    with tqdm(total=epochs * batches.count, unit="batch", leave=False, disable=None) as progress:
        for epoch in range(1, epochs + 1):
            network.train()
            mean_loss = torch.zeros((), device=device)
            for pictures, classes in batches.shuffled():
                crops, targets = augment(pictures, classes)
                with mixed_precision:
                    loss = torch.nn.functional.cross_entropy(network(normalise(crops, preprocessing)), targets)
                optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                schedule.step()
                mean_loss += loss.detach() / batches.count
                progress.update()
            with mixed_precision:
                top1 = _centre_crop_top1(network, held_out_batches, preprocessing)
            log.info("Epoch %d of %d: loss %.3f, held-out top-1 %.1f%%", epoch, epochs, mean_loss, 100 * top1)

    provenance: dict[str, JsonValue] = {
        "source": "alexserve train",
        "epochs": epochs,
        "seed": seed,
        "training_pictures": batches.size,
        "held_out_pictures": held_out_batches.size,
    }
    network = network.to("cpu", memory_format=torch.contiguous_format)
    return Checkpoint(network, labels, preprocessing, provenance, frozenset(map(fingerprint, training.pictures)))


def _labels(training: Dataset, held_out: Dataset) -> tuple[str, ...]:
    labels = tuple(sorted(set(training.labels)))
    if len(labels) < 2:
        raise UnusableData(f"training needs two classes or more, and found only {labels[0]!r}")
    if unknown := sorted(set(held_out.labels) - set(labels)):
        raise UnusableData(f"these classes are in val/ but have no readable pictures in train/: {unknown}")
    return labels


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@torch.no_grad()
def _centre_crop_top1(network: AlexNet, batches: _Batches, preprocessing: Preprocessing) -> float:
    network.eval()
    right = 0
    for pictures, classes in batches.shuffled():
        logits = network(normalise(center_crop(pictures, CROP_SIZE), preprocessing))
        right += int((logits.argmax(1) == classes).sum())
    return right / batches.size
