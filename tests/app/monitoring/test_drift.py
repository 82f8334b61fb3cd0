import numpy as np
import pytest

from alexserve.app.monitoring.drift import DRIFT_IMAGES, drift_scores


def scores_of(ood_scores, held_out_images, random):
    """Each call draws its own held-out images, with their sampling error."""
    held_out = np.sort(random.normal(size=held_out_images))
    return drift_scores(np.searchsorted(held_out, ood_scores) / held_out_images, held_out_images)


@pytest.mark.parametrize("held_out_images", [22, 100, 700])
def test_long_runs_of_familiar_images_rarely_raise_an_alarm(held_out_images):
    random = np.random.default_rng(0)
    alarms = [scores_of(random.normal(size=20_000), held_out_images, random).max() > 1 for _ in range(100)]
    assert np.mean(alarms) <= 0.05


def test_a_quarter_of_other_images_is_noticed_and_then_forgotten():
    random = np.random.default_rng(0)
    for _ in range(20):
        before, during, after = random.normal(size=(3, DRIFT_IMAGES))
        during[::4] += 3
        scores = scores_of([*before, *during, *after], 700, random).reshape(3, -1)
        assert scores[0].max() < 1 < scores[1].max()
        assert scores[2, -1] < 1


def test_neither_a_few_odd_images_nor_very_familiar_ones_are_drift():
    assert drift_scores([1] * 19, 700).max() == 0
    assert drift_scores([1] * 20, 700)[-1] > 1
    assert drift_scores([0] * 1000, 700).max() <= 0
