"""Temperature, prediction sets and novelty."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from alexserve import AlexserveError, Classifier
from alexserve.datasets.copies import fingerprint
from alexserve.datasets.decoded import Dataset
from alexserve.engine.calibrator import Calibrator
from alexserve.engine.probabilities import mean_of_crops
from alexserve.export.calibration import best_temperature, calibrate
from alexserve.export.exporter import export
from alexserve.export.held_out import DatasetOutputs
from tests.conftest import untrained_checkpoint
from tests.support.images import photo, scene
from tests.support.narrow import narrow_checkpoint
from tests.support.reference import by_index


def honest_outputs(random, count):
    """Logits whose softmax is the true chance of each class, and classes drawn from it."""
    logits = random.normal(0, 2, (count, 1, 6)).astype(np.float32)
    return logits, (logits[:, 0] + random.gumbel(size=(count, 6))).argmax(axis=1)


@pytest.mark.parametrize("overconfidence", [0.4, 1, 3])
def test_the_temperature_undoes_overconfidence(overconfidence):
    logits, classes = honest_outputs(np.random.default_rng(0), 4000)
    assert best_temperature(logits * overconfidence, classes) == pytest.approx(overconfidence, rel=0.06)


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = np.tile(np.float32([3, 0]), (30, 1, 1))
    assert 0.95 < mean_of_crops(logits[0], best_temperature(logits, np.zeros(30, int)))[0] < 0.98


def calibration_of(logits, classes):
    pooled_features = np.random.default_rng(0).random((len(classes), 1, 4), np.float32)
    return calibrate([DatasetOutputs("fp32", logits, pooled_features)], classes)


def test_sets_reach_their_coverage_for_nine_calibrations_in_ten():
    random, coverages = np.random.default_rng(0), []
    new_logits, new_classes = honest_outputs(random, 20_000)
    for _ in range(60):
        calibration = calibration_of(*honest_outputs(random, 200))
        calibrator = Calibrator(calibration, calibration.fits[0].model_copy(update={"true_classes": None}))
        true_label = mean_of_crops(new_logits, calibrator.fit.temperature)[np.arange(20_000), new_classes]
        coverages.append((true_label >= calibrator.thresholds(0.8, 6)[new_classes]).mean())
    assert 0.8 <= np.mean(np.array(coverages) >= 0.8) < 1
    assert np.mean(coverages) < 0.85


def test_a_hard_class_gets_its_own_coverage():
    random = np.random.default_rng(0)

    def outputs(count):
        classes = np.arange(count) % 6
        lead = np.eye(6)[classes] * np.where(classes == 0, 1.5, 4)[:, None]
        return (random.normal(size=(count, 6)) + lead).astype(np.float32)[:, None], classes

    calibration, (logits, classes) = calibration_of(*outputs(900)), outputs(3000)

    def coverages(fit):
        calibrator, probabilities = Calibrator(calibration, fit), mean_of_crops(logits, fit.temperature)
        sets = [calibrator.prediction_set(row, 0.9) for row in probabilities]
        assert all(list(row[each]) == sorted(row[each])[::-1] for row, each in zip(probabilities, sets, strict=True))
        return np.bincount(classes, [truth in each for truth, each in zip(classes, sets, strict=True)]) / 500

    assert coverages(calibration.fits[0].model_copy(update={"true_classes": None}))[0] < 0.7
    assert coverages(calibration.fits[0]).min() >= 0.9


def test_a_class_with_too_few_images_keeps_the_common_threshold():
    logits, classes = honest_outputs(np.random.default_rng(0), 60)
    calibration = calibration_of(logits, classes)
    assert len(set(Calibrator(calibration, calibration.fits[0]).thresholds(0.9, 6))) == 1


def held_out(count, labels=("ant", "bee", "cat", "dog")):
    return Dataset(np.array([scene(seed) for seed in range(count)]), [labels[n % len(labels)] for n in range(count)])


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    return folder, export(untrained_checkpoint("compact"), folder, held_out(100)).calibration


@pytest.mark.parametrize("crops", [1, 10])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_what_is_served_is_what_was_calibrated(calibrated, precision, crops):
    folder, calibration = calibrated
    with Classifier(folder, precision=precision, device="cpu") as classifier:
        results = classifier.predict(map(scene, range(100)), crops=crops)
    [fit] = [fit for fit in calibration.fits if (fit.precision, fit.crops) == (classifier.precision, crops)]
    served = sorted(by_index(result)[n % 4] for n, result in enumerate(results))
    np.testing.assert_allclose(served, fit.true_label_probabilities, rtol=1e-5)
    assert fit.temperature > 2  # the labels are arbitrary, so any confidence is too much
    covered = [classifier.labels[n % 4] in result.prediction_set for n, result in enumerate(results)]
    assert all(covered)  # 25 images vouch for a class's 90% only if none is missed
    assert any(len(result.prediction_set) < 4 for result in results)


def test_novelty_is_even_for_images_like_the_held_out_ones(calibrated):
    with Classifier(calibrated[0]) as classifier:
        alike = classifier.predict(map(scene, range(100, 200)))
    assert 0.4 < np.mean([result.novelty for result in alike]) < 0.6
    assert sum(result.unfamiliar for result in alike) <= 12


def test_the_built_in_model_calls_blanks_and_noise_unfamiliar():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8))
    with Classifier() as classifier:
        results = classifier.predict([noise, Image.new("RGB", (9, 9), "white"), Image.new("RGB", (9, 9), "black")])
    assert [result.unfamiliar for result in results] == [True] * 3


def test_more_coverage_gives_larger_sets_until_the_images_run_out(server):
    sets = [
        server.predict(photo(), coverage=level).json()["results"][0]["prediction_set"] for level in (1e-9, 0.9, 0.995)
    ]
    assert 1 == len(sets[0]) <= len(sets[1]) < len(sets[2])
    refusal = server.predict(photo(), coverage=0.9999)
    assert refusal.status_code == 400
    assert "needs 23025 held-out images" in refusal.json()["detail"]


def test_an_uncalibrated_model_claims_nothing(server):
    [result] = server.predict(photo(), model="small").json()["results"]
    assert [result[field] for field in ("prediction_set", "novelty", "unfamiliar")] == [None] * 3


def test_training_images_are_left_out_and_too_few_is_said(tmp_path, caplog):
    dataset = held_out(30)
    checkpoint = replace(narrow_checkpoint("compact"), trained_on=frozenset(map(fingerprint, dataset.images[:10])))
    export(checkpoint, tmp_path, dataset)
    assert "Leaving out 10 of 30" in caplog.text
    assert "needs 22 labelled held-out images, and there are 20" in caplog.text
    with Classifier(tmp_path) as classifier:
        assert classifier.predict(photo()).prediction_set is None
        with pytest.raises(AlexserveError, match=r"coverage.* less than 1"):
            classifier.predict(photo(), coverage=90)
