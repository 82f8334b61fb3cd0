"""The optimisers and the learning rate schedules."""

import math
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from alexserve.model.training.history import Epoch
from alexserve.model.training.recipe import Optimisation

_WARM_UP_FRACTION: Final = 0.1
_MAX_REDUCTIONS: Final = 3  # as in the paper
_NEWTON_SCHULZ: Final = (3.4445, -4.7750, 2.0315)


def make_optimisers(
    recipe: Optimisation, module: nn.Module, last_layer: nn.Module, dtype: torch.dtype
) -> list[Optimizer]:
    parameters = [each for each in module.parameters() if each.requires_grad]
    if recipe.method == "sgd":
        return [SGD(parameters, recipe.rate, recipe.momentum, weight_decay=recipe.weight_decay, fused=True)]
    vectors, matrices = ([each for each in parameters if (each.ndim > 1) == wide] for wide in (False, True))
    hidden = [each for each in matrices if recipe.method == "muon" and each is not last_layer.weight]
    groups: list[dict[str, Any]] = [
        {"params": vectors, "weight_decay": 0},
        {"params": [each for each in matrices if not any(each is other for other in hidden)]},
    ]
    adamw = AdamW(groups, recipe.rate, (recipe.momentum, 0.999), weight_decay=recipe.weight_decay, fused=True)
    return [adamw, Muon(hidden, recipe, dtype)] if hidden else [adamw]


class Muon(Optimizer):
    """Nesterov momentum, with each layer's update made orthogonal and scaled to the size of AdamW's.

    torch.optim.Muon takes no convolutions, and always uses bfloat16, which is very slow on CPUs that emulate it.
    """

    def __init__(self, weights: list[nn.Parameter], recipe: Optimisation, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": recipe.rate})
        self._recipe, self._dtype = recipe, dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group], momentum = self.param_groups, self._recipe.momentum
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["velocity"] = torch.zeros_like(weight)
            direction = weight.grad.lerp(state["velocity"].lerp_(weight.grad, 1 - momentum), momentum)
            update = _orthogonalised(direction.flatten(1).to(self._dtype))
            weight.mul_(1 - group["lr"] * self._recipe.weight_decay)
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * 0.2 * math.sqrt(max(update.shape)))


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring every singular value near to 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def rate_at(recipe: Optimisation, progress: float, history: Sequence[Epoch]) -> float:
    """The learning rate at `progress`, from 0 to 1. It is stateless, so a resumed run has no scheduler to restore."""
    if recipe.schedule == "one-cycle":
        return recipe.rate * min(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION))
    best_loss, best_top1, stalled, reductions = math.inf, 0.0, 0, 0
    for epoch in history:
        stalled = 0 if epoch.held_out_loss < best_loss or epoch.held_out_top1 > best_top1 else stalled + 1
        best_loss, best_top1 = min(best_loss, epoch.held_out_loss), max(best_top1, epoch.held_out_top1)
        if stalled == recipe.patience:
            stalled, reductions = 0, reductions + 1
    return float(recipe.rate / 10 ** min(reductions, _MAX_REDUCTIONS))
