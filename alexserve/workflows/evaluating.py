"""`alexserve evaluate`, from its arguments to the scores."""

import logging
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from pydantic import DirectoryPath

from alexserve.catalog import BUILT_IN_NOTICE, ModelChoice, find_models
from alexserve.datasets.reader import open_held_out
from alexserve.datasets.seen import FINGERPRINTS_FILE
from alexserve.engine.engine import Engine
from alexserve.evaluation.comparison import compare
from alexserve.evaluation.data import LabelledData, match_to_model
from alexserve.evaluation.evaluator import Evaluation, run_evaluation
from alexserve.evaluation.report import require_report_path, write_report
from alexserve.evaluation.result import EvaluationResult
from alexserve.evaluation.summary import summarise
from alexserve.manifest import Manifest, read_manifest
from alexserve.options import DEFAULTS, CropCount, DeviceChoice, PrecisionChoice, PredictOptions, StrPath

log = logging.getLogger(__name__)


class _Options(PredictOptions):
    split: str | None
    other: DirectoryPath | None
    device: DeviceChoice
    precision: PrecisionChoice


class _Model(NamedTuple):
    name: str
    folder: Path
    manifest: Manifest


def evaluate(
    data: StrPath,
    model: ModelChoice | None = None,
    *,
    split: str | None = None,
    against: ModelChoice | None = None,
    other: StrPath | None = None,
    crops: CropCount = DEFAULTS.crops,
    coverage: float = DEFAULTS.coverage,
    report: StrPath | None = None,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
) -> EvaluationResult:
    """Measure a model on labelled images. The options are those of `alexserve evaluate`."""
    options = _Options.checked(
        split=split, other=other, crops=crops, coverage=coverage, device=device, precision=precision
    )
    if report:
        require_report_path(Path(report))
    if model is None:
        log.info(BUILT_IN_NOTICE)
    ours, theirs = _find(model), None if against is None else _find(against)
    with open_held_out(Path(data), ours.manifest.labels, split) as contents:
        our_data = match_to_model(contents, ours.name, ours.manifest)
        their_data = match_to_model(contents, theirs.name, theirs.manifest) if theirs else None
        evaluation, comparison = _run(ours, our_data, options, options.other), None
        if theirs and their_data:
            comparison = compare(evaluation, _run(theirs, their_data, options), options.crops)
        result = EvaluationResult(**vars(summarise(evaluation, options.crops, comparison)))
        if report:
            write_report(Path(report), evaluation, result)
            log.info("Wrote %s", report)
    return result


def _find(choice: ModelChoice | None) -> _Model:
    [(name, folder)] = find_models([] if choice is None else [choice]).items()
    manifest = read_manifest(folder)
    if "training_pictures" in manifest.provenance and not (folder / FINGERPRINTS_FILE).exists():
        log.info("%s has no %s, so images that it was trained on cannot be pointed out", name, FINGERPRINTS_FILE)
    return _Model(name, folder, manifest)


def _run(model: _Model, data: LabelledData, options: _Options, other: Path | None = None) -> Evaluation:
    with closing(Engine({model.name: model.folder}, options.device, options.precision)) as engine:
        log.info("Running on %s (%s) in %s", engine.device, engine.device_reason, engine.model().precision)
        return run_evaluation(engine, data, options.coverage, other)
