"""Training, an epoch at a time."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from alexserve.model.checkpoint import Checkpoint
from alexserve.model.dataset import Dataset
from alexserve.model.errors import UnusableData, UnusableModel
from alexserve.model.geometry import CROP_SIZE, CROPS, Crop
from alexserve.model.network import AlexNet, normalise
from alexserve.training.augmentation import Augmenter, Views
from alexserve.training.data import TrainingData, batches
from alexserve.training.distillation import Imitation, teacher_maps
from alexserve.training.history import Epoch
from alexserve.training.optimisers import make_optimisers, rate_at
from alexserve.training.plan import Plan
from alexserve.training.starting import adapted_network, fresh_network, preprocessing_for, tie_positions
from alexserve.training.team import Team

_OTHER_IMAGES_PER_LABELLED: Final = 0.5
_OTHER_WEIGHT_IN_A_MIX: Final = 0.2


class _Learner(nn.Module):
    """All that has weights to learn, as the one module that DistributedDataParallel needs."""

    def __init__(self, network: AlexNet, imitation: Imitation | None) -> None:
        super().__init__()
        self.network, self.imitation = network, imitation

    def forward(self, crops: Tensor, views: Views, teacher: Tensor | None = None) -> tuple[Tensor, Tensor | int]:
        """The logits, and the distance from the teacher."""
        layers = self.network.features
        last_map = layers[:-2](crops)  # before its pooling and activation
        logits = self.network.classifier(layers[-2:](last_map).flatten(1))
        return logits.float(), self.imitation(last_map, teacher, views) if self.imitation else 0


def _targets(classes: Tensor, class_count: int, views: Views) -> Tensor:
    """One-hot rows, and even odds for the images that are in no class (outlier exposure), mixed as the views are."""
    hot = one_hot(classes, class_count + 1).float()
    # A small flower on a landscape is still a flower, so an other image counts for less than its area.
    mixed = views.mixed(hot[:, :-1] + hot[:, -1:] * _OTHER_WEIGHT_IN_A_MIX / class_count)
    return mixed / mixed.sum(1, keepdim=True)


def _recolour(pictures: Tensor, chosen: Tensor) -> Tensor:
    """Shuffle the colour channels of the chosen images."""
    pictures[chosen] = pictures[chosen][..., torch.randperm(3)]
    return pictures


class Trainer:
    """Each epoch's randomness comes from the seed and its number alone, so a run can be taken up between any two."""

    def __init__(
        self, plan: Plan, data: TrainingData, team: Team, origin: Checkpoint | None = None, cache: Path | None = None
    ) -> None:
        architecture, recipe, seed = plan.architecture, plan.recipe, plan.seed
        self._data, self._recipe, self._seed, self._team = data, recipe, seed, team
        self.epochs = recipe.optimisation.epochs_for(data.size)
        self.steps_an_epoch = recipe.optimisation.steps_an_epoch(data.size)
        if min(team.gather(len(data.labelled_rows))) < self.steps_an_epoch:
            raise UnusableData(f"a batch must have a picture for each of the {team.size} processes: raise batch_size")
        self.history: list[Epoch] = []
        self._arrays = [data.share.pictures, data.classes_of(data.share)]
        if recipe.distillation:
            self._arrays.append(teacher_maps(recipe.distillation.teacher, data.share.pictures, team, cache))

        torch.manual_seed(seed)
        if origin:
            self.network = adapted_network(origin, architecture, data.labels)
        else:
            self.network = fresh_network(architecture, len(data.labels), recipe.start)
        if recipe.start.tie_positions:
            tie_positions(self.network)
        self.preprocessing = plan.preprocessing or preprocessing_for(recipe.start, data.colours)
        imitation = Imitation(architecture.stages[-1].width, self._arrays[2].shape[-1]) if recipe.distillation else None
        if imitation and origin:
            imitation.start_small()
        self._learner = _Learner(self.network, imitation).to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._forward = nn.parallel.DistributedDataParallel(self._learner) if team.size > 1 else self._learner
        last_layer = self.network.weighted_layers()[-1]
        self._optimisers = make_optimisers(recipe.optimisation, self._learner, last_layer, team.dtype)
        self._augment = Augmenter(recipe.augmentation, self.preprocessing, data.colours, team)
        counts = torch.tensor(data.class_counts, dtype=torch.float32, device=team.device)
        weights = counts**-recipe.optimisation.class_balance
        self._class_weights = weights * counts.sum() / (weights * counts).sum()
        if team.size > 1:
            self._settle_gradient_buckets()

    def train_epoch(self, after_each_step: Callable[[], object] = lambda: None) -> Epoch:
        start, done, team = time.perf_counter(), len(self.history), self._team
        generator = np.random.default_rng([self._seed, done, team.rank])
        torch.manual_seed(generator.integers(2**63))
        picks = self._epoch_batches(generator)
        self._learner.train()
        totals = torch.zeros(2, device=team.device)
        for step, batch in enumerate(batches(self._arrays, picks, team.device)):
            share_done = (done + (step + 0.5) / self.steps_an_epoch) / self.epochs
            rate = rate_at(self._recipe.optimisation, share_done, self.history)
            totals += self._step(rate, *batch)
            after_each_step()
        loss, top1 = np.sum(team.gather(totals.tolist()), axis=0) / self._data.size
        if not math.isfinite(loss):
            raise UnusableModel(f"training diverged in epoch {done + 1}: start anew, with a lower rate in a recipe")
        epoch = Epoch(done + 1, rate, float(loss), float(top1), *self._judge(), time.perf_counter() - start)
        self.history.append(epoch)
        return epoch

    @torch.no_grad()
    def logits(self, dataset: Dataset, crop: Crop = CROPS[0]) -> Tensor:
        """Of one crop of each picture, without dropout."""
        self._learner.eval()

        def parts() -> Iterator[Tensor]:
            rows = np.arange(len(dataset.labels))
            picks = np.array_split(rows, self._recipe.optimisation.steps_an_epoch(len(rows)))
            for [pictures] in batches([dataset.pictures], picks, self._team.device):
                crops = pictures.narrow(1, crop.top, CROP_SIZE).narrow(2, crop.left, CROP_SIZE).permute(0, 3, 1, 2)
                with self._team.mixed_precision():
                    yield self.network(normalise(crops.flip(3) if crop.mirrored else crops, self.preprocessing))

        return torch.cat(list(parts())).float().cpu()

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self._learner.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "history": [tuple(epoch) for epoch in self.history],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._learner.load_state_dict(state["weights"])
        for optimiser, its_state in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(its_state)
        self.history = [Epoch(*epoch) for epoch in state["history"]]

    def _epoch_batches(self, generator: np.random.Generator) -> list[np.ndarray]:
        labelled, others = self._data.labelled_rows, self._data.other_rows
        # Even parts, so that batch norm never sees a last batch of one or two.
        picks = np.array_split(generator.permutation(labelled), self.steps_an_epoch)
        if not len(others):
            return picks
        drawn = np.resize(generator.permutation(others), math.ceil(_OTHER_IMAGES_PER_LABELLED * len(labelled)))
        extras = np.array_split(drawn, self.steps_an_epoch)
        return [generator.permutation(np.concatenate(rows)) for rows in zip(picks, extras, strict=True)]

    def _settle_gradient_buckets(self) -> None:
        """DDP regroups the gradients after its first backward pass, which changes the rounding of their sums.

        Getting that over with now makes a resumed run's first step the same as an unbroken run's.
        """
        self._learner.eval()
        [[pictures, _, *teacher]] = batches(self._arrays, [self._data.labelled_rows[:1]], self._team.device)
        with self._team.mixed_precision():
            logits, distance = self._forward(*self._augment(pictures), *teacher)
        (logits.sum() + distance).backward()
        self._learner.zero_grad()

    def _step(self, rate: float, pictures: Tensor, classes: Tensor, teacher: Tensor | None = None) -> Tensor:
        """The summed loss of the batch's labelled images, and how many it got right."""
        recipe = self._recipe
        labelled = classes < len(self._data.labels)
        if len(self._data.other_rows):  # in new colours they are still other things, and harder to learn by heart
            pictures = _recolour(pictures, ~labelled & (torch.rand(len(classes), device=classes.device) < 0.5))
        crops, views = self._augment(pictures)
        targets = _targets(classes, len(self._data.labels), views)
        with self._team.mixed_precision():
            logits, distance = self._forward(crops, views, teacher)
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=recipe.optimisation.label_smoothing)
        loss = (losses * (targets @ self._class_weights)).mean()
        (loss + recipe.distillation.weight * distance if recipe.distillation else loss).backward()
        if largest := recipe.optimisation.largest_gradient:
            nn.utils.clip_grad_norm_(self._learner.parameters(), largest)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        return torch.stack([(losses.detach() * labelled).sum(), (logits.argmax(1) == classes).sum()])

    def _judge(self) -> tuple[float, float]:
        """The held-out loss and top-1. Each process takes a share."""
        held_out, team = self._data.held_out, self._team
        own = Dataset(held_out.pictures[team.rank :: team.size], held_out.labels[team.rank :: team.size])
        totals = [0.0, 0.0]
        if own.labels:
            logits, classes = self.logits(own), torch.from_numpy(self._data.classes_of(own))
            totals = [float(cross_entropy(logits, classes, reduction="sum")), int((logits.argmax(1) == classes).sum())]
        loss, top1 = np.sum(team.gather(totals), axis=0) / len(held_out.labels)
        return float(loss), float(top1)
