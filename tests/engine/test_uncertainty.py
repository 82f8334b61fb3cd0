"""Monte-Carlo dropout and heat maps."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw

from alexserve import AlexserveError, Classifier
from alexserve.engine.probabilities import uncertainty_metrics
from alexserve.export.exporter import export
from tests.conftest import untrained_checkpoint
from tests.support.images import encoded, photo, scene
from tests.support.narrow import narrow_checkpoint
from tests.support.processes import run, serving
from tests.support.reference import by_index, torch_crops

SAMPLES = 4000


@pytest.fixture(scope="module", params=["before", "after"])
def dropout_model(request, tmp_path_factory):
    checkpoint = untrained_checkpoint("compact", dropout=0.4, dropout_position=request.param)
    checkpoint.network.classifier[-1].weight.data *= 3
    export(checkpoint, folder := tmp_path_factory.mktemp("dropout"))
    return checkpoint.network, folder


@torch.no_grad()
def torch_samples(network, image, crops):
    """With PyTorch's own dropout. Seeding it alike for each crop makes a sample one thinned network."""
    head, samples = network.classifier.train(), 0
    for features in network.features(torch_crops(image, crops)).flatten(1):
        torch.manual_seed(0)
        samples += head(features.expand(SAMPLES, -1)).softmax(1) / crops
    return samples


@pytest.mark.parametrize(("precision", "crops"), [("fp32", 1), ("auto", 1), ("fp32", 10)])
def test_dropout_agrees_with_pytorchs(dropout_model, precision, crops):
    network, folder = dropout_model
    samples = torch_samples(network, scene(), crops)
    with Classifier(folder, precision=precision) as classifier:
        result = classifier.uncertainty(scene(), samples=SAMPLES, seed=0, crops=crops)
    entropy, mean_entropy = (torch.special.entr(each).sum(-1).mean().item() for each in (samples.mean(0), samples))
    assert entropy - mean_entropy > 0.1, "the masks must matter, or this test shows nothing"
    # The standard error of each difference is under 0.008.
    np.testing.assert_allclose(by_index(result), samples.mean(0), atol=0.025)
    np.testing.assert_allclose(by_index(result, "std"), samples.std(0), atol=0.02)
    assert result.mutual_information == pytest.approx(entropy - mean_entropy, abs=0.025)
    assert result.entropy == pytest.approx(entropy, abs=0.05)
    assert result.variation_ratio == pytest.approx(1 - samples.argmax(1).bincount().max().item() / SAMPLES, abs=0.035)


def test_the_measures_tell_disagreement_from_shared_doubt():
    assert uncertainty_metrics(np.array([[1.0, 0.0], [0.0, 1.0]])) == pytest.approx((np.log(2), np.log(2), 0.5))
    assert uncertainty_metrics(np.array([[0.5, 0.5], [0.5, 0.5]])) == pytest.approx((np.log(2), 0, 0))


def sample(server, content, **params):
    return server.http.post("/v1/uncertainty", content=content, params=params)


def test_a_seed_gives_the_same_answer_whatever_else_is_asked(server):
    first = sample(server, photo()).json()
    assert (first["samples"], first["crops"]) == (32, 1)
    assert sample(server, photo(), seed="").json()["results"][0]["predictions"] != first["results"][0]["predictions"]
    with ThreadPoolExecutor(12) as pool:
        for seed in range(12):
            pool.submit(sample, server, photo(seed), seed=seed, crops=10, samples=5 + seed)
            pool.submit(server.predict, photo(seed))
        files = [("f", (None, photo(1)))] * 11 + [("f", (None, photo()))]
        again = server.http.post("/v1/uncertainty", files=files, params={"seed": first["seed"]}).json()
    assert again["results"][-1] == first["results"][0]


def test_every_interface_gives_the_same_samples(server, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(photo())
    [over_http] = sample(server, photo(), seed=7, samples=40, crops=10).json()["results"]
    with Classifier() as classifier:
        assert classifier.uncertainty(photo(), seed=7, samples=40, crops=10).model_dump(mode="json") == over_http
    arguments = ["predict", path, "--seed=7", "--samples=40", "--crops=10"]
    assert json.loads(run(*arguments, "--format=jsonl").stdout) == over_http | {"filename": str(path)}
    assert f"mutual information {over_http['mutual_information']:.3f}" in run(*arguments).stdout
    assert str(over_http["predictions"][0]["std"]) in run(*arguments, "--format=csv").stdout


@pytest.mark.parametrize(("params", "status"), [({"samples": 1025}, 413), ({"samples": 1}, 400), ({"seed": -1}, 400)])
def test_options_out_of_range_are_named(server, params, status):
    reply = sample(server, photo(), **params)
    assert reply.status_code == status
    assert next(iter(params)) in reply.json()["detail"]


@pytest.mark.parametrize(
    ("options", "env"),
    [(["--no-uncertainty"], {}), ([], {"ALEXSERVE_UNCERTAINTY": "0"}), ([], {"ALEXSERVE_NO_UNCERTAINTY": "1"})],
)
def test_the_route_can_be_removed(options, env):
    with serving(*options, env=env) as server:
        assert sample(server, photo()).status_code == 404
        assert "/v1/uncertainty" not in server.http.get("/openapi.json").json()["paths"]
        assert not server.http.get("/v1/models").json()["models"][0]["uncertainty"]


def test_a_model_without_dropout_is_refused(tmp_path):
    export(narrow_checkpoint("compact", dropout=0), tmp_path)
    with Classifier(tmp_path) as classifier, pytest.raises(AlexserveError, match="trained without dropout"):
        classifier.uncertainty(photo())


def draw_flower(image, centre, radius, petals="gold", heart="saddlebrown"):
    pen = ImageDraw.Draw(image)
    for angle in np.linspace(0, 2 * np.pi, 16, endpoint=False):
        spokes = [(angle - 0.3, 0.5), (angle, 1), (angle + 0.3, 0.5), (angle, 0)]
        pen.polygon([tuple(centre + radius * reach * np.array([np.cos(a), np.sin(a)])) for a, reach in spokes], petals)
    pen.circle(centre, radius * 0.4, heart)
    return image


def centre_of_heat(result):
    left, top, right, bottom = result["box"]
    heat = np.array(result["heatmap"])
    assert (heat.min() >= 0, heat.max()) == (True, 1)
    row, column = np.argwhere(heat > 0.5).mean(axis=0)
    return np.array([left + (right - left) * (column + 0.5) / 6, top + (bottom - top) * (row + 0.5) / 6])


def explain(server, content, **params):
    return server.http.post("/v1/explain", content=content, params=params).json()


@pytest.mark.parametrize("centre", [(600, 300), (1000, 300), (800, 600), (560, 880), (1080, 840)])
def test_the_heat_map_follows_an_object_in_the_upright_image(server, centre):
    upright = draw_flower(Image.new("RGB", (1600, 1200), "grey"), centre, 160)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    [result] = explain(server, file, label="sunflowers")["results"]
    assert np.abs(centre_of_heat(result) - centre).max() < 150  # a cell is 150 wide


def test_each_label_has_its_own_heat_map(server):
    image = draw_flower(Image.new("RGB", (256, 256), "grey"), (70, 70), 40)
    file = encoded(draw_flower(image, (186, 186), 40, petals="white", heart="gold"))
    sunflower, daisy = (explain(server, file, label=label)["results"][0] for label in ("sunflowers", "daisy"))
    assert centre_of_heat(sunflower).max() < 100 < 156 < centre_of_heat(daisy).min()


def test_by_default_the_centre_crops_answer_is_explained(server):
    [result], [plain] = explain(server, photo())["results"], server.predict(photo(), crops=1).json()["results"]
    assert plain.items() <= result.items()
    assert result["explained"] == plain["predictions"][0]["label"]
    with Classifier() as classifier:
        assert classifier.explain(scene()).model_dump(mode="json") == explain(server, encoded(scene()))["results"][0]
    assert "nearest are ['roses'" in explain(server, photo(), label="rose")["detail"]
