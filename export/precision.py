"""Checking that int8 and fp16 stay close to fp32, on the held-out images or else on synthetic ones."""

import logging
from collections.abc import Sequence
from typing import Final

import numpy as np

from alexserve.engine.backends.interface import Backend, Floats, Passes
from alexserve.engine.probabilities import mean_of_crops
from alexserve.errors import InferenceFailed
from alexserve.export.exportable import Exportable
from alexserve.export.held_out import NO_CLASS, DatasetOutputs, HeldOut, evenly_spaced, run_dataset
from alexserve.export.synthetic_images import synthetic_images
from alexserve.manifest import Int8, PrecisionCheck, Quantisation

log = logging.getLogger(__name__)

# A CPU runs fp16 slowly, and its errors are tiny unless it overflows. So a large network gets fewer images.
_MIN_FP16_IMAGES, _MAX_FP16_IMAGES, _FP16_SECONDS = 2, 32, 6
_LARGEST_FP16_VALUE: Final = float(np.finfo(np.float16).max) / 4
_MAX_RANGE_IMAGES: Final = 128
_SYNTHETIC_IMAGES: Final = 64
_MEAN_DISTANCE_LIMIT: Final = 0.025
_PERCENTILE_99_DISTANCE_LIMIT: Final = 0.15
_TOP1_LOSS_LIMIT: Final = 0.005


class PrecisionChecker:
    def __init__(self, model: Exportable, held_out: HeldOut | None) -> None:
        self._model, side = model, model.preprocessing.resize
        self._images = held_out.images if held_out else synthetic_images(_SYNTHETIC_IMAGES, 2, side)
        self._classes = held_out.classes if held_out else None
        self._others = held_out.others if held_out else []
        # Use every second photo, so that the check includes unseen ones. Synthetic images widen dull photos' ranges.
        photos = evenly_spaced(held_out.images[::2], _MAX_RANGE_IMAGES) if held_out else []
        self._measured = model.measure(synthetic_images(_SYNTHETIC_IMAGES, 1, side), photos)

        backend = model.backend("fp32")
        affordable = int(_FP16_SECONDS / backend.estimated_seconds(Passes(10)))
        self._fp16_images = int(np.clip(affordable, _MIN_FP16_IMAGES, _MAX_FP16_IMAGES))
        if not held_out and not self._measured.quantisations:  # only fp16's check needs them
            self._images = self._images[: self._fp16_images]
        self._reference = run_dataset(self._images, backend)
        self.served = [self._with_others(self._reference, backend)]
        """The outputs at each precision that needs a calibration of its own: the held-out images, then the others."""

    def int8(self) -> Int8 | None:
        """The fastest quantisation that passes, or else the last that failed."""
        result = None
        try:
            for candidates in self._measured.quantisations:
                if (result := self._best_of(candidates)).check.passed:
                    break
        except InferenceFailed as error:
            log.info("CPUs will run it in fp32, because int8 failed: %s", error)
            return None
        if result:
            _log_verdict(result)
        return result

    def fp16(self) -> PrecisionCheck | None:
        """None if fp16 might overflow. A CPU run may not show that, since it keeps 32 bits between layers."""
        if self._measured.largest_value > _LARGEST_FP16_VALUE:
            return None
        rows = evenly_spaced(range(len(self._images)), self._fp16_images)
        try:
            reduced = run_dataset([self._images[row] for row in rows], self._model.backend("fp16"))
        except InferenceFailed:
            return None
        classes = None if self._classes is None else self._classes[rows]
        return check_precision(reduced.logits, self._reference.logits[rows], classes)

    def _best_of(self, candidates: Sequence[Quantisation]) -> Int8:
        best = candidates[0]
        if len(candidates) > 1:  # compare them on centre crops, which takes a tenth of the time
            trial = min(map(self._on_centre_crops, candidates), key=lambda each: each.check.mean_distance)
            if not trial.check.passed:
                return trial
            best = trial
        # Limited pairs spare older CPUs a slow guard, but cost a little precision.
        limited = self._on_ten_crops(best.model_copy(update={"limit_pairs": True}))
        return limited if limited.check.passed else self._on_ten_crops(best)

    def _on_ten_crops(self, quantisation: Quantisation) -> Int8:
        reduced = run_dataset(self._images, backend := self._model.backend("int8", quantisation))
        check = check_precision(reduced.logits, self._reference.logits, self._classes)
        if check.passed:
            self.served.append(self._with_others(reduced, backend))
        return Int8.model_validate(dict(quantisation) | {"check": check})

    def _on_centre_crops(self, quantisation: Quantisation) -> Int8:
        reduced = run_dataset(self._images, self._model.backend("int8", quantisation), crops=1)
        check = check_precision(reduced.logits, self._reference.logits[:, :1], self._classes)
        return Int8(**dict(quantisation), check=check)

    def _with_others(self, outputs: DatasetOutputs, backend: Backend) -> DatasetOutputs:
        return outputs.concatenate(run_dataset(self._others, backend)) if self._others else outputs


def _log_verdict(int8: Int8) -> None:
    check, floats = int8.check, f" with its first {int8.float_layers} layers in float" if int8.float_layers else ""
    log.info(
        "On %d %s images, int8%s moved the probabilities by %.3f on average and %.2f at the 99th percentile%s, "
        "so CPUs will run it in %s.",
        *(check.pictures, check.checked_on, floats, check.mean_distance, check.percentile_99_distance),
        f", and cost {100 * check.top1_loss:.1f} points" if check.top1_loss and check.top1_loss > 0 else "",
        "int8" if check.passed else "fp32",
    )
    if check.passed and not int8.limit_pairs:
        log.info("It needs the weights' full range, so x86 CPUs without VNNI will run it more slowly.")
    if not check.passed and check.checked_on == "generated":
        log.info("Generated images are a hard test, and set poor ranges. With --data, int8 may pass.")


def check_precision(reduced: Floats, reference: Floats, classes: np.ndarray | None) -> PrecisionCheck:
    """Compares logits [images, 10 crops, classes]. Each figure is the worse of the centre-crop and ten-crop values.

    `classes` is None for generated images.
    """
    actual, expected = (np.array([mean_of_crops(x[:, :1]), mean_of_crops(x)]) for x in (reduced, reference))
    distances = np.abs(actual - expected).sum(axis=-1) / 2
    mean, percentile_99 = float(distances.mean(axis=1).max()), float(np.percentile(distances, 99, axis=1).max())
    passed = mean <= _MEAN_DISTANCE_LIMIT and percentile_99 <= _PERCENTILE_99_DISTANCE_LIMIT

    top1_loss = None
    if classes is not None and (labelled := int((classes != NO_CLASS).sum())):
        correct, baseline = ((side.argmax(axis=-1) == classes).sum(axis=1) for side in (actual, expected))
        lost = int((baseline - correct).max())
        top1_loss = lost / labelled
        passed &= lost <= 1 or top1_loss <= _TOP1_LOSS_LIMIT  # in a small set, one near tie proves nothing
    return PrecisionCheck(
        passed=passed,
        checked_on="generated" if classes is None else "held-out",
        pictures=len(reference),
        mean_distance=mean,
        percentile_99_distance=percentile_99,
        top1_loss=top1_loss,
    )
