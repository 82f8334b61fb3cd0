"""Training, an epoch at a time."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from alexserve.datasets.decoded import Dataset
from alexserve.errors import UnusableData, UnusableModel
from alexserve.images.preprocessing import CROP_SIZE, CROPS, Crop
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.network import AlexNet, normalise
from alexserve.model.training.augmentation import Augmenter, Views
from alexserve.model.training.batching import Array, batches, kept_on_gpu
from alexserve.model.training.config import RunConfig
from alexserve.model.training.cuda_graphs import ReplayedPass
from alexserve.model.training.data import TrainingData
from alexserve.model.training.distillation import DistillationHead, teacher_maps
from alexserve.model.training.distributed import DistributedContext
from alexserve.model.training.history import Epoch
from alexserve.model.training.initialization import (
    adapted_network,
    fit_last_layer,
    freeze_convolutions,
    fresh_network,
    preprocessing_for,
    tie_positions,
)
from alexserve.model.training.optimisers import make_optimisers, rate_at

_MAX_IMAGES_FOR_LAST_LAYER: Final = 2000
_OTHER_IMAGES_PER_LABELLED: Final = 0.5
_OTHER_WEIGHT_IN_A_MIX: Final = 0.2


class _TrainingModule(nn.Module):
    """The network and any distillation head, as the single module that DistributedDataParallel needs."""

    def __init__(self, network: AlexNet, distillation_head: DistillationHead | None) -> None:
        super().__init__()
        self.network = network
        self.imitation = distillation_head  # the name is a key in stored runs

    def forward(self, crops: Tensor, views: Views | None, teacher: Tensor | None = None) -> tuple[Tensor, Tensor | int]:
        """The logits, and the distance from the teacher."""
        logits, last_map = self.network.logits_and_map(crops)
        return logits.float(), self.imitation(last_map, teacher, views) if self.imitation else 0


def _targets(classes: Tensor, class_count: int, views: Views) -> Tensor:
    """One-hot targets, or uniform ones for images outside the classes (outlier exposure), mixed like the views."""
    encoded = one_hot(classes, class_count + 1).float()
    # A small flower on a landscape is still a flower, so an `--other` image weighs less than its area in a mix.
    mixed = views.mixed(encoded[:, :-1] + encoded[:, -1:] * _OTHER_WEIGHT_IN_A_MIX / class_count)
    return mixed / mixed.sum(1, keepdim=True)


def _recolour(images: Tensor, chosen: Tensor) -> Tensor:
    """Shuffle the colour channels of the chosen images."""
    order = torch.randperm(3).tolist()
    if images.is_cuda:  # indexing by a mask would wait for the GPU
        return torch.where(chosen[:, None, None, None], torch.stack([images[..., each] for each in order], -1), images)
    images[chosen] = images[chosen][..., order]
    return images


class Trainer:
    """Each epoch's randomness comes from the seed and its number alone, so a run can resume after any epoch."""

    def __init__(
        self,
        config: RunConfig,
        data: TrainingData,
        context: DistributedContext,
        origin: Checkpoint | None = None,
        cache: Path | None = None,
    ) -> None:
        architecture, recipe, seed = config.architecture, config.recipe, config.seed
        self._data, self._recipe, self._seed, self._context = data, recipe, seed, context
        self.epochs = recipe.optimisation.epochs_for(data.size)
        self.steps_per_epoch = recipe.optimisation.steps_per_epoch(data.size)
        if min(context.gather(len(data.labelled_rows))) < self.steps_per_epoch:
            raise UnusableData(
                f"a batch must have an image for each of the {context.world_size} processes: raise batch_size"
            )
        self.history: list[Epoch] = []
        arrays = [data.share.images, data.classes_of(data.share)]
        if recipe.distillation:
            arrays.append(teacher_maps(recipe.distillation.teacher, data.share.images, context, cache))
        shard = slice(context.rank, None, context.world_size)
        self._held_out_classes = torch.from_numpy(data.classes_of(data.held_out)[shard])
        *self._arrays, self._held_out_images = kept_on_gpu([*arrays, data.held_out.images[shard]], context.device)

        torch.manual_seed(seed)
        if origin:
            self.network = adapted_network(origin, architecture, data.labels)
        else:
            self.network = fresh_network(architecture, len(data.labels), recipe.start)
        if recipe.start.tie_positions:
            tie_positions(self.network)
        freeze_convolutions(self.network, recipe.optimisation.frozen_convolutions)
        self.preprocessing = config.preprocessing or preprocessing_for(recipe.start, data.colours)
        student_width = architecture.stages[-1].width
        projection = DistillationHead(student_width, self._arrays[2].shape[-1]) if recipe.distillation else None
        if projection and origin:
            projection.scale_down_weights()
        self._module = _TrainingModule(self.network, projection)
        self._module.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if origin and origin.labels != data.labels and recipe.start.fit_last_layer:
            self._fit_last_layer()
        self._forward = nn.parallel.DistributedDataParallel(self._module) if context.world_size > 1 else self._module
        last_layer = self.network.named_layers()["fc8"]
        self._optimisers = make_optimisers(recipe.optimisation, self._module, last_layer, context.dtype)
        self._augment = Augmenter(recipe.augmentation, self.preprocessing, data.colours, context)
        counts = torch.tensor(data.class_counts, dtype=torch.float32, device=context.device)
        weights = counts**-recipe.optimisation.class_balance
        self._class_weights = weights * counts.sum() / (weights * counts).sum()
        # A teacher's maps are cropped differently at each step, and DDP adds its own work to the backward pass.
        can_replay = context.device.type == "cuda" and context.world_size == 1 and not recipe.distillation
        self._replayed = ReplayedPass(self._module.parameters()) if can_replay else None
        if context.world_size > 1:
            self._warm_up_ddp()

    def train_epoch(self, after_each_step: Callable[[], object] = lambda: None) -> Epoch:
        start, done, context = time.perf_counter(), len(self.history), self._context
        generator = np.random.default_rng([self._seed, done, context.rank])
        torch.manual_seed(generator.integers(2**63))
        batch_rows = self._epoch_batches(generator)
        self._module.train()
        totals = torch.zeros(2, device=context.device)
        for step, batch in enumerate(batches(self._arrays, batch_rows, context.device)):
            progress = (done + (step + 0.5) / self.steps_per_epoch) / self.epochs
            rate = rate_at(self._recipe.optimisation, progress, self.history)
            totals += self._step(rate, *batch)
            after_each_step()
        loss, top1 = np.sum(context.gather(totals.tolist()), axis=0) / self._data.size
        if not math.isfinite(loss):
            raise UnusableModel(f"training diverged in epoch {done + 1}: start anew, with a lower rate in a recipe")
        epoch = Epoch(done + 1, rate, float(loss), float(top1), *self._validate(), time.perf_counter() - start)
        self.history.append(epoch)
        return epoch

    def logits(self, dataset: Dataset, crop: Crop = CROPS[0]) -> Tensor:
        """The logits for one crop of each image, in eval mode."""
        return self._outputs(self.network, dataset.images, np.arange(len(dataset.labels)), crop)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self._module.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "history": [tuple(epoch) for epoch in self.history],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._module.load_state_dict(state["weights"])
        for optimiser, optimiser_state in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser_state)
        self.history = [Epoch(*epoch) for epoch in state["history"]]

    @torch.no_grad()
    def _outputs(self, layers: nn.Module, pixels: Array, rows: np.ndarray, crop: Crop = CROPS[0]) -> Tensor:
        self._module.eval()
        batch_rows, outputs = np.array_split(rows, self._recipe.optimisation.steps_per_epoch(len(rows))), []
        with self._context.mixed_precision():  # around the loop, so that the weights are cast once
            for [images] in batches([pixels], batch_rows, self._context.device):
                crops = images.narrow(1, crop.top, CROP_SIZE).narrow(2, crop.left, CROP_SIZE).permute(0, 3, 1, 2)
                outputs.append(layers(normalise(crops.flip(3) if crop.mirrored else crops, self.preprocessing)))
        return torch.cat(outputs).float().cpu()

    def _fit_last_layer(self) -> None:
        images, classes = self._arrays[0], self._data.classes_of(self._data.share)
        rows = self._data.labelled_rows
        rows = rows[:: math.ceil(len(rows) * self._context.world_size / _MAX_IMAGES_FOR_LAST_LAYER)]
        *hidden, last = self.network.classifier
        features = self._outputs(nn.Sequential(self.network.features, nn.Flatten(), *hidden), images, rows)
        gathered = self._context.gather((features, torch.from_numpy(classes[rows])))
        assert isinstance(last, nn.Linear)
        fit_last_layer(last, *map(torch.cat, zip(*gathered, strict=True)))

    def _epoch_batches(self, generator: np.random.Generator) -> list[np.ndarray]:
        labelled, others = self._data.labelled_rows, self._data.other_rows
        # Split evenly, so that batch norm never sees a last batch of one or two.
        batch_rows = np.array_split(generator.permutation(labelled), self.steps_per_epoch)
        if not len(others):
            return batch_rows
        drawn = np.resize(generator.permutation(others), math.ceil(_OTHER_IMAGES_PER_LABELLED * len(labelled)))
        extras = np.array_split(drawn, self.steps_per_epoch)
        return [generator.permutation(np.concatenate(rows)) for rows in zip(batch_rows, extras, strict=True)]

    def _warm_up_ddp(self) -> None:
        """DDP regroups the gradients after its first backward pass, which changes the rounding of their sums.

        A dummy pass now makes a resumed run's first step match an uninterrupted run's.
        """
        self._module.eval()
        [[images, _, *teacher]] = batches(self._arrays, [self._data.labelled_rows[:1]], self._context.device)
        with self._context.mixed_precision():
            logits, distance = self._forward(*self._augment(images), *teacher)
        (logits.sum() + distance).backward()
        self._module.zero_grad()

    def _step(self, rate: float, images: Tensor, classes: Tensor, teacher: Tensor | None = None) -> Tensor:
        """Take one optimiser step. Return the labelled images' summed loss, and how many were classified correctly."""
        if len(self._data.other_rows):  # recolouring makes the `--other` images harder to memorise
            others = classes == len(self._data.labels)
            images = _recolour(images, others & (torch.rand(len(classes), device=classes.device) < 0.5))
        crops, views = self._augment(images)
        batch = crops, _targets(classes, len(self._data.labels), views), classes
        if self._replayed:
            totals = self._replayed(self._backpropagate, *batch)
        else:
            totals = self._backpropagate(*batch, views, teacher)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        return totals

    def _backpropagate(
        self, crops: Tensor, targets: Tensor, classes: Tensor, views: Views | None = None, teacher: Tensor | None = None
    ) -> Tensor:
        recipe = self._recipe
        with self._context.mixed_precision():
            logits, distance = self._forward(crops, views, teacher)
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=recipe.optimisation.label_smoothing)
        loss = (losses * (targets @ self._class_weights)).mean()
        (loss + recipe.distillation.weight * distance if recipe.distillation else loss).backward()
        if max_norm := recipe.optimisation.largest_gradient:
            nn.utils.clip_grad_norm_(self._module.parameters(), max_norm)
        labelled = classes < len(self._data.labels)
        return torch.stack([(losses.detach() * labelled).sum(), (logits.argmax(1) == classes).sum()])

    def _validate(self) -> tuple[float, float]:
        """The held-out loss and top-1. Each process evaluates one shard."""
        classes, totals = self._held_out_classes, [0.0, 0.0]
        if len(classes):
            logits = self._outputs(self.network, self._held_out_images, np.arange(len(classes)))
            totals = [float(cross_entropy(logits, classes, reduction="sum")), int((logits.argmax(1) == classes).sum())]
        loss, top1 = np.sum(self._context.gather(totals), axis=0) / len(self._data.held_out.labels)
        return float(loss), float(top1)
