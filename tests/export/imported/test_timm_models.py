import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from alexserve import AlexserveError, Classifier
from alexserve.catalog import find_models
from alexserve.engine.backends.interface import Passes
from alexserve.engine.loading import LoadedModel
from alexserve.engine.probabilities import mean_of_crops
from alexserve.export.synthetic_images import synthetic_images
from alexserve.workflows.exporting import export_model
from tests.support.gpu import on_a_gpu
from tests.support.reference import by_index, distance

LABELS = ["ant", "bee", "cat"]
RESNET = "resnet10t", {"channels": [16] * 4, "stem_width": 8, "drop_rate": 0.2}
TRANSFORMER = "vit_tiny_patch16_224", {"img_size": 64, "embed_dim": 24, "depth": 1}


def saved(folder, architecture, arguments, classes=3, labels=LABELS, **preprocessing):
    """A random model as timm saves one for the Hub. Returns its name."""
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=classes, **arguments)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    config = {"input_size": [3, 64, 64], "crop_pct": 0.95, "interpolation": "bicubic", "mean": [0.5, 0.4, 0.3]}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": config | preprocessing}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"num_classes": classes, "label_names": labels}))
    save_file(network.state_dict(), folder / "model.safetensors")
    return f"local-dir:{folder}"


@pytest.mark.parametrize(("kind", "crop_mode"), [(RESNET, "center"), (TRANSFORMER, "squash")], ids=["cnn", "vit"])
def test_it_answers_as_timm_does(kind, crop_mode, photo, tmp_path):
    name = saved(tmp_path / "mine", *kind, crop_mode=crop_mode)
    network = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        crop = transform(photo)[None]
        expected, features = network(crop).softmax(1)[0], network.forward_head(network.forward_features(crop), True)

    folder = export_model(f"timm:{name}", tmp_path / "out")
    with Classifier(folder, precision="fp32") as classifier:
        assert list(classifier.labels) == LABELS
        assert distance(by_index(classifier.predict(photo, crops=1)), expected.numpy()) < 0.002
        assert torch.cosine_similarity(torch.tensor([classifier.embed(photo).embedding]), features) > 0.9999
    backend = LoadedModel("mine", folder, "cpu", "auto").backend
    assert (backend.has_dropout, backend.heatmap_span is not None) == (kind is RESNET, kind is RESNET)


@on_a_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 0.005)])
@pytest.mark.parametrize("kind", [RESNET, TRANSFORMER], ids=["cnn", "vit"])
def test_a_gpu_answers_as_timm_and_the_cpu_do(kind, precision, tolerance, tmp_path):
    name = saved(tmp_path / "mine", *kind)
    network, folder = timm.create_model(name, pretrained=True).eval(), export_model(f"timm:{name}", tmp_path / "out")
    on_cpu, on_gpu = LoadedModel("", folder, "cpu", "fp32").backend, LoadedModel("", folder, "cuda", precision).backend
    assert on_gpu.precision == {"auto": "fp16", "fp32": "fp32"}[precision]
    preprocessing = on_gpu.preprocessing
    images = synthetic_images(3, 0, preprocessing.resize)
    for crops in (1, 10):
        for image, output in zip(images, on_gpu.run(images, Passes(crops)), strict=True):
            pixels = (preprocessing.cut(image, crops) / 255 - preprocessing.mean) / preprocessing.std
            expected = network(torch.tensor(pixels).float().permute(0, 3, 1, 2)).softmax(1).mean(0).detach()
            assert distance(mean_of_crops(output.logits[0]), expected.numpy()) < tolerance
    for passes in [Passes(1, samples=8), Passes(1, heatmap=True)] if kind is RESNET else []:
        [ours], [theirs] = (each.run(images[:1], passes, [7]) for each in (on_gpu, on_cpu))
        assert abs(mean_of_crops(ours.logits) - mean_of_crops(theirs.logits)).max() < tolerance


def test_as_a_model_it_is_converted_once(tmp_path, monkeypatch):
    name = "timm:" + saved(tmp_path / "my.model", *TRANSFORMER, classes=1000, labels=None)
    [(served_as, folder)] = find_models([name]).items()
    loaded = LoadedModel(served_as, folder, "cpu", "auto")
    assert (served_as, loaded.labels[1], loaded.wordnet_ids[1]) == ("my.model", "goldfish", "n01443537")

    monkeypatch.setattr("alexserve.catalog.find_spec", lambda _: None)
    assert find_models([name]) == {served_as: folder}
    saved(tmp_path / "my.model", *RESNET)
    with pytest.raises(AlexserveError, match=r"first use of .* needs PyTorch"):
        find_models([name])


@pytest.mark.parametrize(
    ("reason", "changes", "options"),
    [
        ("no classifier", {"classes": 0}, {}),
        ("--labels", {"labels": None}, {}),
        ("border", {"crop_mode": "border"}, {}),
        ("--mean is not for a timm model", {}, {"mean": (0.5, 0.5, 0.5)}),
        ("--crop-share is only for an .onnx file", {}, {"crop_share": 1}),
    ],
)
def test_a_refusal_says_why(reason, changes, options, tmp_path):
    with pytest.raises(AlexserveError, match=reason):
        export_model("timm:" + saved(tmp_path / "mine", *TRANSFORMER, **changes), tmp_path / "out", **options)


def test_an_unknown_name_is_refused(tmp_path):
    with pytest.raises(AlexserveError, match="timm could not load nonesuch"):
        export_model("timm:nonesuch", tmp_path / "out")
