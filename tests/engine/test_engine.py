import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from alexserve import AlexserveError, Classifier, Failure
from alexserve.engine.backends.sessions import choose_device
from alexserve.engine.engine import Engine, NamedImage
from alexserve.errors import DeviceUnavailable, UnreadableImage, UnusableModel
from alexserve.export.exporter import export
from tests.support.images import encoded, photo, scene
from tests.support.narrow import in_torchvision, narrow_checkpoint
from tests.support.processes import error_line, run
from tests.support.reference import by_index, distance, torch_probabilities


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A narrow network in torchvision's layout with 1,000 classes, and its model folder."""
    checkpoint = narrow_checkpoint("torchvision", labels=tuple(map(str, range(1000))))
    export(checkpoint, folder := tmp_path_factory.mktemp("narrow"))
    return in_torchvision(checkpoint.network), folder


@pytest.fixture(scope="module", params=["fp32", "int8"])
def thousand(request, exported):
    with Classifier(exported[1], device="cpu", precision="fp32" if request.param == "fp32" else "auto") as classifier:
        assert classifier.precision == request.param
        yield classifier


@pytest.fixture(scope="module")
def small(small_model):
    with Classifier(small_model) as classifier:
        yield classifier


@pytest.mark.parametrize("crops", [1, 10])
def test_answers_are_torchvisions(thousand, exported, crops):
    torchvision_network, _ = exported
    for seed in range(4):
        expected = torch_probabilities(torchvision_network, scene(seed), crops)
        answer = by_index(thousand.predict(encoded(scene(seed)), crops=crops, top_k=1000))
        if thousand.precision == "fp32":
            np.testing.assert_allclose(answer, expected, rtol=1e-4)
        else:
            other_count = torch_probabilities(torchvision_network, scene(seed), 11 - crops)
            assert distance(answer, expected) < min(0.02, distance(answer, other_count) / 2)


def test_an_answer_does_not_depend_on_its_batch(thousand):
    images = [photo(seed) for seed in range(10)] + [Image.new("RGB", (9, 9), shade) for shade in ("black", "white")]
    questions = [(image, crops) for image in images for crops in (1, 10)]

    def ask(task):
        return by_index(thousand.predict(task[0], crops=task[1], top_k=1000))

    alone = list(map(ask, questions))
    with ThreadPoolExecutor(len(questions)) as pool:
        together = list(pool.map(ask, questions))
    np.testing.assert_allclose(together, alone, rtol=0 if thousand.precision == "int8" else 1e-5)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_follow_the_cpus_allowed():
    script = (
        "import os, threading, alexserve; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "classifier = alexserve.Classifier(); print(sum(each.name == 'alexserve' for each in threading.enumerate()))"
    )
    assert run("-Pc", script, command=[sys.executable]).stdout == "1\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_use_after_a_fork_is_an_error_and_not_a_hang():
    script = "import os, alexserve; c = alexserve.Classifier(); os.wait() if os.fork() else c.predict(b'')"
    assert "do not survive a fork" in run("-Pc", script, command=[sys.executable]).stderr


def test_cuda_is_never_quietly_replaced_by_the_cpu():
    device, reason = choose_device("auto")
    if device == "cuda":
        pytest.skip("CUDA runs here")
    assert reason.startswith("CUDA cannot run here: ")
    with pytest.raises(DeviceUnavailable, match=reason):
        Classifier(device="cuda")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a C compiler")
def test_a_driver_that_cannot_run_anything_is_found_out(tmp_path):
    run("-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1", command=["cc"], input="int cuInit(int _) { return 0; }")
    done = run("serve", "flowers", "--device=cuda", "--port=0", env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert "CUDA cannot run here" in error_line(done)
    assert "no NVIDIA driver" not in done.stderr
    assert "onnxruntime:Default" not in done.stderr


def test_paths_bytes_and_pillow_images_agree(small, tmp_path):
    (path := tmp_path / "é.jpg").write_bytes(photo())
    with Image.open(path) as opened:
        results = small.predict([path, str(path), photo(), opened])
    assert [result.filename for result in results] == [str(path), str(path), None, None]
    assert all(result.predictions == small.predict(path).predictions for result in results)
    assert results[0].label == small.labels[by_index(results[0]).argmax()]


def test_a_pillow_image_may_change_once_it_is_handed_over(small):
    def frames():
        canvas = Image.new("RGB", (256, 256))
        for seed in range(8):
            canvas.paste(scene(seed))
            yield canvas

    assert small.predict(frames()) == [small.predict(scene(seed)) for seed in range(8)]


def test_one_bad_image_raises_and_among_others_is_reported(small, tmp_path):
    with pytest.raises(AlexserveError, match="No such file"):
        small.predict(tmp_path / "missing.jpg")
    bad, good, huge = small.predict([b"text", photo(), Image.new("1", (1, 2_000_000))])
    assert isinstance(bad, Failure)
    assert (bad.error.code, huge.error.code) == ("unreadable_image", "too_large")
    assert good == small.predict(photo())


def test_a_preview_is_made_by_a_worker_and_raises_its_images_error(small_model):
    with closing(Engine({"small": small_model})) as engine:
        assert engine.preview(NamedImage(None, photo())).result(30) == engine.decoder.preview(photo())
        with pytest.raises(UnreadableImage):
            engine.preview(NamedImage(None, b"text")).result(30)


def test_streaming_reads_only_a_little_ahead(small):
    files = iter([photo()] * 100_000)
    answers = small.stream(files)
    next(answers)
    answers.close()
    assert len(list(files)) > 90_000


@pytest.mark.parametrize("options", [{"crops": 5}, {"top_k": 0}])
def test_bad_options_are_named(small, options):
    with pytest.raises(AlexserveError, match=next(iter(options))):
        small.predict(photo(), **options)


def edit_manifest(**changes):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edit_manifest(format_version=99, labels=None), "format version 99.*upgrade"),
        (edit_manifest(labels=["too", "few"]), "2 labels for 4 outputs"),
        (edit_manifest(architecture=None), "manifest.json is damaged: architecture"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (lambda folder: os.truncate(folder / "model.onnx", 100_000), "model.onnx is damaged"),
        (lambda folder: (folder / "model.onnx").unlink(), "model.onnx: No such file"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(small_model, tmp_path, damage, cause):
    folder = shutil.copytree(small_model, tmp_path / "broken")
    damage(folder)
    with pytest.raises(UnusableModel, match=cause) as refusal:
        Classifier(folder)
    assert str(folder) in str(refusal.value)
