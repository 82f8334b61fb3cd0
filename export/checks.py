"""The two gates of an export: ONNX must equal PyTorch, and a reduced precision must stay close to fp32."""

from typing import Final

import numpy as np
import torch
from torch import Tensor

from alexserve.engine.graph import Floats
from alexserve.engine.probabilities import mean_of_crops
from alexserve.engine.runtime import Session
from alexserve.export.held_out import NO_CLASS
from alexserve.model.errors import UnusableModel
from alexserve.model.manifest import PrecisionCheck
from alexserve.model.network import AlexNet

_LOGIT_TOLERANCE: Final = 1e-4  # as a share of the largest logit
_MEAN_DISTANCE_LIMIT: Final = 0.025
_PERCENTILE_99_DISTANCE_LIMIT: Final = 0.15
_TOP1_LOSS_LIMIT: Final = 0.005


@torch.no_grad()
def require_parity(onnx_model: bytes, network: AlexNet, crops: Tensor) -> None:
    expected = network(crops).numpy()
    if not np.isfinite(expected).all():
        raise UnusableModel("the weights give NaN or infinite outputs: did their training diverge?")
    difference = np.abs(Session(onnx_model, "cpu")(crops.contiguous().numpy())[0] - expected).max()
    if not difference <= _LOGIT_TOLERANCE * max(1, np.abs(expected).max()):
        raise UnusableModel(f"the ONNX model's logits differ from PyTorch's by {difference:.2g}")


def check_precision(reduced: Floats, exact: Floats, classes: np.ndarray | None) -> PrecisionCheck:
    """Compares logits [pictures, 10 crops, classes]. Each figure is the worse of the centre crop's and the ten's.

    `classes` is None for generated pictures.
    """
    ours, theirs = (np.array([mean_of_crops(logits[:, :1]), mean_of_crops(logits)]) for logits in (reduced, exact))
    distances = np.abs(ours - theirs).sum(axis=-1) / 2
    mean, percentile_99 = float(distances.mean(axis=1).max()), float(np.percentile(distances, 99, axis=1).max())
    passed = mean <= _MEAN_DISTANCE_LIMIT and percentile_99 <= _PERCENTILE_99_DISTANCE_LIMIT

    top1_loss = None
    if classes is not None and (labelled := int((classes != NO_CLASS).sum())):
        right_by_us, right_by_them = ((side.argmax(axis=-1) == classes).sum(axis=1) for side in (ours, theirs))
        lost = int((right_by_them - right_by_us).max())
        top1_loss = lost / labelled
        passed &= lost <= 1 or top1_loss <= _TOP1_LOSS_LIMIT  # in a small set, one near tie proves nothing
    return PrecisionCheck(
        passed=passed,
        checked_on="generated" if classes is None else "held-out",
        pictures=len(exact),
        mean_distance=mean,
        percentile_99_distance=percentile_99,
        top1_loss=top1_loss,
    )
