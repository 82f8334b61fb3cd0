"""Other servers' protocols get a novelty only for monitoring, and only for so many images."""

from contextlib import closing

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from alexserve.app.monitoring import predictions
from alexserve.app.server import create_app
from alexserve.app.settings import Settings
from alexserve.catalog import find_models
from alexserve.engine.engine import Engine
from tests.support.images import photo


@pytest.mark.parametrize(("captures", "per_second", "scored"), [(False, 0, 3), (False, 1e9, 5), (True, 0, 5)])
def test_every_image_is_answered_and_counted_but_only_some_are_scored(
    monkeypatch, tmp_path, captures, per_second, scored
):
    monkeypatch.setattr(predictions, "WINDOW_IMAGES", 3)
    monkeypatch.setattr(predictions, "_SCORES_PER_SECOND", per_second)
    settings = Settings(capture=tmp_path if captures else None)
    with closing(Engine(find_models(["flowers"]), threads=1)) as engine:
        http = TestClient(create_app(engine, settings))
        replies = [http.post("/hf/flowers?crops=1", content=photo(0)).json() for _ in range(5)]
        assert http.post("/hf/flowers", content=b"?").status_code == 400
        assert http.post("/v1/predict?crops=1", content=photo(0)).json()["results"][0]["novelty"] is not None
        families = list(text_string_to_metric_families(http.get("/metrics").text))
    samples = {sample.name: sample for family in families for sample in family.samples}
    top = replies[0][0]
    assert replies == [replies[0]] * 5
    assert samples["alexserve_predictions_total"].labels["label"] == top["label"]
    assert samples["alexserve_predictions_total"].value == 6
    assert samples["alexserve_confidence_sum"].value == pytest.approx(6 * top["score"])
    assert samples["alexserve_set_size_count"].value == scored + 1
