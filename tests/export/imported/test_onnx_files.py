import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from PIL import Image
from torchvision import transforms

from alexserve import AlexserveError, Classifier
from alexserve.engine.backends.graph_builder import Graph, integers
from alexserve.engine.backends.interface import Passes
from alexserve.engine.backends.onnx import backend
from alexserve.engine.backends.onnx.first_layer import on_pixel_blocks
from alexserve.engine.backends.onnx.graphs import body
from alexserve.engine.backends.sessions import Session
from alexserve.engine.loading import LoadedModel
from alexserve.export.synthetic_images import synthetic_images
from alexserve.images.preprocessing import Preprocessing
from alexserve.manifest import read_manifest
from alexserve.model.sources import load_weights
from alexserve.workflows.exporting import export_model
from tests.support import onnx_graphs as nets
from tests.support.onnx_graphs import LABELS, SIDE, WIDTH, logits, model
from tests.support.processes import run
from tests.support.reference import by_index

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)


def exported(onnx_model, folder, **options):
    file, labels = nets.save(onnx_model, folder)
    return export_model(file, folder / "out", **{"labels": labels, "mean": MEAN, "std": STD} | options)


def expected(photo, crops=1, resize=36, interpolation=Image.Resampling.BILINEAR, build=logits):
    """By torchvision and stock ONNX Runtime."""
    scaled = transforms.Resize(resize, interpolation)(photo)
    views = transforms.TenCrop(SIDE)(transforms.CenterCrop(resize)(scaled)) if crops == 10 else [scaled]
    finish = transforms.Compose([transforms.CenterCrop(SIDE), transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    session = onnxruntime.InferenceSession(model(build).SerializeToString(), providers=["CPUExecutionProvider"])
    powers = np.exp(session.run(None, {"features": np.array([finish(view) for view in views])})[0])
    return (powers / powers.sum(axis=1, keepdims=True)).mean(axis=0)


def distance(actual, exact):
    """In log odds, which still show an error when one class has nearly all the probability."""
    return np.ptp(np.log(actual / exact))


def served(folder, photo, crops=1):
    with Classifier(folder, precision="fp32", threads=2) as classifier:
        return by_index(classifier.predict(photo, crops=crops))


def from_uint8(graph, x):
    mean, std = 255 * np.array([MEAN, STD], np.float32).reshape(2, 3, 1, 1)
    return logits(graph, graph("Div", graph("Sub", graph.cast(x, np.float32), mean), std))


def with_other_outputs(graph, x):
    return [nets.pooled(graph, x), graph("ArgMax", logits(graph, x), axis=1), logits(graph, x)]


def with_a_branch(graph, x):
    """The first layer is in an If that depends on the image, and its weights are outside."""
    stem = graph.constant(nets.STEM)

    def branch(name):
        node = helper.make_node("Conv", [x, stem], [name], strides=[4, 4], pads=[2] * 4)
        return helper.make_graph([node], name, [], [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)])

    is_bright = graph("Greater", graph("ReduceMean", x, keepdims=0), np.float32(0))
    chosen = graph("If", is_bright, then_branch=branch("bright"), else_branch=branch("dark"))
    features = graph("Flatten", graph("GlobalAveragePool", nets.residual_block(graph, graph("Relu", chosen))))
    return graph("Gemm", features, nets.DENSE, nets.BIAS, transB=1)


SPELLINGS = {
    "plain": (model(), {}),
    "a batch of one": (model(shape=(1, 3, SIDE, SIDE)), {}),
    "a batch of four": (model(shape=(4, 3, SIDE, SIDE)), {}),
    "a batch of one, fixed inside": (model(lambda g, x: logits(g, g("Reshape", x, integers(1, 3, SIDE, SIDE)))), {}),
    "no batch in the output": (model(lambda g, x: g("Squeeze", logits(g, x)), (1, 3, SIDE, SIDE)), {}),
    "any size": (model(shape=(-1, 3, "height", "width")), {"size": SIDE}),
    "channels last and a softmax": (model(nets.as_keras_writes, (None, SIDE, SIDE, 3)), {}),
    "log softmax": (model(lambda g, x: g("LogSoftmax", logits(g, x))), {}),
    "a convolution as the head": (model(nets.with_convolution_as_head), {}),
    "BGR": (model(lambda g, x: logits(g, g("Gather", x, integers(2, 1, 0), axis=1))), {"channel_order": "bgr"}),
    "uint8": (model(from_uint8, dtype=np.uint8), {"mean": None, "std": None}),
    "fp16": (nets.in_fp16(), {}),
    "other outputs": (model(with_other_outputs), {}),
    "a branch": (model(with_a_branch), {}),
    "an old opset": (nets.as_old_exporters_write(), {}),
}


@pytest.mark.parametrize(("onnx_model", "options"), SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_a_network_gives_its_answers(onnx_model, options, photo, tmp_path):
    folder = exported(onnx_model, tmp_path, **options)
    for crops in (1, 10):
        assert distance(served(folder, photo, crops), expected(photo, crops)) < 0.02
    loaded = LoadedModel("net", folder, "cpu", "auto")
    onnx.checker.check_model(folder / "model.onnx")
    assert loaded.embedding_size == WIDTH
    assert loaded.backend.heatmap_span == SIDE / 36


def test_a_softmax_in_basic_operators_is_not_applied_twice(photo, tmp_path):
    folder = exported(model(nets.with_softmax_spelt_out), tmp_path)
    assert distance(served(folder, photo), expected(photo)) < 0.02
    with Classifier(folder) as classifier, pytest.raises(AlexserveError, match="heat map"):
        classifier.explain(photo)


def test_a_grey_network_gets_grey_pixels(photo, tmp_path):
    grey = model(lambda g, x: logits(g, g("Concat", x, x, x, axis=1)), (1, 1, SIDE, SIDE))
    same = {"mean": (0.5,) * 3, "std": (0.2,) * 3}
    (other := tmp_path / "other").mkdir()
    in_colour = served(exported(model(), other, **same), photo.convert("L"))
    assert distance(served(exported(grey, tmp_path, **same), photo), in_colour) < 0.02


@pytest.mark.parametrize(
    ("options", "resize", "interpolation"),
    [
        ({"crop_share": 0.9, "interpolation": "bicubic"}, 35, Image.Resampling.BICUBIC),
        ({"crop_share": 1, "interpolation": "lanczos", "squash": True}, (SIDE, SIDE), Image.Resampling.LANCZOS),
    ],
)
def test_the_options_set_the_preprocessing(options, resize, interpolation, photo, tmp_path):
    actual = served(exported(model(), tmp_path, **options), photo)
    assert distance(actual, expected(photo, 1, resize, interpolation)) < 0.02 < distance(actual, expected(photo))


def test_external_data_is_exported_and_served_without_pytorch(photo, tmp_path):
    file, labels = nets.save(model(), tmp_path, save_as_external_data=True, location="net.data", size_threshold=0)
    program = "import sys; sys.modules.update(torch=None, timm=None); import alexserve.__main__"
    options = ["--labels", labels, "--mean", "0.4,0.5,0.6", "--std", "0.2,0.3,0.4", "--out", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-c", program, "export", file, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Assuming --crop-share 0.875 --interpolation bilinear --channel-order rgb" in done.stderr

    (tmp_path / "net.data").unlink()
    assert distance(served(tmp_path / "out", photo), expected(photo)) < 0.02
    with pytest.raises(AlexserveError, match=r"weights are in another file.*net\.data"):
        export_model(file, tmp_path / "again", labels=labels, mean=MEAN, std=STD)


def with_two_inputs(graph, x):
    return graph("Add", logits(graph, x), graph.add_input("text", np.float32, [1, 3]))


def in_training_mode(graph, x):
    return logits(graph, graph("Dropout", x, np.float32(0.99), np.bool_(True)))


REFUSALS = {
    "2 inputs": (model(with_two_inputs), {}),
    "its input is INT64": (model(lambda g, x: g.cast(x, np.float32), ("N", 128), np.int64), {}),
    "only cuts square crops": (model(shape=(1, 3, 32, 48)), {}),
    r"output is \[1, 16, 8, 8\]": (model(nets.feature_map), {}),
    r"output is \[1, 1\]": (model(lambda g, x: g("ReduceMax", logits(g, x), integers(1))), {}),
    "no output of floats": (model(lambda g, x: g("ArgMax", logits(g, x), axis=1)), {}),
    "sigmoid": (model(lambda g, x: g("Sigmoid", logits(g, x))), {}),
    "NaN": (model(lambda g, x: g("Div", logits(g, x), np.float32(0))), {}),
    "training mode": (model(in_training_mode), {}),
    "Mystery": (model(lambda g, x: g("org.example.Mystery", logits(g, x))), {}),
    "3 labels, but the model has 16 outputs": (model(nets.pooled), {}),
    "give --labels": (model(), {"labels": None}),
    "give --mean and --std.*0.485,0.456,0.406": (model(), {"std": None}),
    "leave out --mean": (model(from_uint8, dtype=np.uint8), {}),
    "takes only 32 x 32": (model(), {"size": 64}),
    "--crop-share must be": (model(), {"crop_share": 87.5}),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_says_why_and_writes_nothing(reason, tmp_path):
    onnx_model, options = REFUSALS[reason]
    with pytest.raises(AlexserveError, match=reason):
        exported(onnx_model, tmp_path, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", model().SerializeToString()[:999]], ids=len)
def test_a_damaged_file_is_refused(content, tmp_path):
    (file := tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(AlexserveError, match=r"not an ONNX file|no graph"):
        export_model(file, tmp_path / "out")


def test_dropout_and_heat_maps_follow_from_the_head(photo, tmp_path):
    folder = exported(model(nets.with_dropout), tmp_path)
    network, [image] = LoadedModel("net", folder, "cpu", "fp32").backend, synthetic_images(1, 0, 36)
    [(outputs, [features])] = network.run([image], Passes(1, samples=4000), [1])
    np.testing.assert_allclose(outputs[1:].mean(axis=0), outputs[0], atol=0.1)
    variance = (nets.DENSE**2 @ features**2) * 0.25 / 0.75
    np.testing.assert_allclose(outputs[1:, 0].var(axis=0), variance, rtol=0.1)

    [(outputs, _)] = network.run([image], Passes(1, heatmap=True))
    np.testing.assert_allclose(outputs[1] + (outputs[2:] - outputs[1]).sum(axis=0), outputs[0], atol=1e-4)
    with Classifier(folder) as classifier:
        assert classifier.uncertainty(photo, seed=3) == classifier.uncertainty(photo, seed=3)
        assert np.shape(classifier.explain(photo).heatmap) == (8, 8)


@pytest.fixture
def data(tmp_path):
    for number, image in enumerate(synthetic_images(36, 5)):
        (class_folder := tmp_path / "data" / LABELS[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_folder / f"{number}.jpg")
    return tmp_path / "data"


def test_first_layers_that_int8_would_spoil_stay_in_float(data, tmp_path):
    def with_large_offset(graph, x):
        offset, identity = np.full(WIDTH, 1000, np.float32), np.eye(WIDTH, dtype=np.float32)[..., None, None]
        x = graph("Relu", graph("Conv", x, nets.STEM, offset, strides=[4, 4], pads=[2] * 4))
        x = graph("Relu", graph("Conv", x, identity, -offset))
        x = graph("Relu", graph("Conv", x, nets.FIRST))
        return graph("Gemm", graph("Flatten", graph("GlobalAveragePool", x)), nets.DENSE.T)

    int8 = read_manifest(exported(model(with_large_offset), tmp_path, data=data)).int8
    assert (int8.check.passed, int8.float_layers) == (True, 2)


def test_a_folder_is_calibrated_again_but_not_trained(photo, data, tmp_path):
    (other := tmp_path / "other").mkdir()
    for level in range(6):
        Image.new("L", (50, 40), 40 * level).save(other / f"{level}.png")
    first = exported(model(), tmp_path)
    again = export_model(first, tmp_path / "again", data=data, other=other)

    manifest = read_manifest(again)
    assert manifest.onnx_sha256 == read_manifest(first).onnx_sha256
    assert manifest.fp16.passed
    assert 0 < manifest.int8.check.mean_distance < 0.005
    with Classifier(again) as classifier:
        assert classifier.precision == "int8"
        assert classifier.predict(photo).prediction_set
        assert classifier.predict(Image.new("L", (64, 64), 99)).unfamiliar
        with pytest.raises(AlexserveError, match="dropout"):
            classifier.uncertainty(photo)
    with pytest.raises(AlexserveError, match="not trained"):
        load_weights(str(again))


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
def test_int8_is_right_on_a_cpu_without_vnni(photo, tmp_path):
    photo.save(file := tmp_path / "photo.png")
    with Classifier(folder := exported(model(), tmp_path)) as classifier:
        assert classifier.precision == "int8"
        native = by_index(classifier.predict(file))
    emulated = ["qemu-x86_64", "-cpu", "Haswell", sys.executable]
    done = run("-P", "-m", "alexserve", "predict", file, "--model", folder, "--format=jsonl", command=emulated)
    assert distance(by_index(json.loads(done.stdout)), native) < 0.01


@pytest.mark.parametrize(("kernel", "stride", "pads"), [(7, 2, [3] * 4), (3, 2, [0, 0, 1, 1]), (4, 4, [0] * 4)])
def test_the_first_layer_is_the_same_on_pixel_blocks(kernel, stride, pads):
    def first_layer(graph, x):
        weight = np.random.default_rng(0).normal(size=(2, 3, kernel, kernel)).astype(np.float32)
        return [graph.rename(graph("Conv", x, weight, strides=[stride] * 2, pads=pads), "features")]

    graph, preprocessing = (
        Graph("crops", np.float32, ["N", 3, SIDE, SIDE]),
        Preprocessing(crop=SIDE, mean=(0.2, 0.4, 0.6)),
    )
    plain = body(graph.fetch(first_layer(graph, graph.input)), preprocessing)
    regrouped, crops = on_pixel_blocks(plain, preprocessing), preprocessing.cut(synthetic_images(1, 0)[0], 1)
    assert regrouped is not plain
    actual, exact = (Session(each.SerializeToString(), "cpu")(crops) for each in (regrouped, plain))
    np.testing.assert_allclose(actual, exact, atol=1e-3)


def test_a_network_that_int8_and_fp16_would_spoil_runs_in_fp32(tmp_path):
    def chaotic(graph, x):
        return graph("Sin", graph("Mul", logits(graph, x), np.float32(1e5)))

    manifest = read_manifest(folder := exported(model(chaotic), tmp_path))
    assert not manifest.int8.check.passed
    assert manifest.fp16 is None
    assert LoadedModel("net", folder, "cpu", "auto").precision == "fp32"


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_the_gpu_path_pads_and_splits_batches(precision, tmp_path, monkeypatch):
    folder, images = exported(model(), tmp_path), synthetic_images(5, 0, 36)
    on_cpu = LoadedModel("net", folder, "cpu", "fp32").backend
    monkeypatch.setattr(backend, "Session", lambda graph, _, *more, **options: Session(graph, "cpu", *more, **options))
    on_gpu = LoadedModel("net", folder, "cuda", precision).backend
    assert on_gpu.precision == {"auto": "fp16", "fp32": "fp32"}[precision]
    for passes in (Passes(10), Passes(1, heatmap=True)):
        for actual, exact in zip(on_gpu.run(images, passes), on_cpu.run(images, passes), strict=True):
            np.testing.assert_allclose(actual.logits, exact.logits, atol=0.02)
