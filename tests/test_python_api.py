"""What `Classifier` and `Client` both promise, and the package's own names."""

import re
import sys
from io import BytesIO, StringIO

import numpy as np
import pytest
import torch
from PIL import Image

import alexserve
from alexserve import Classifier, Client, Failure
from alexserve.errors import InvalidRequest, UnreadableImage
from tests.support.images import encoded, photo, scene
from tests.support.processes import ROOT, run

IMAGE = scene(size=(301, 260))
PIXELS = np.array(IMAGE)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1).contiguous()


@pytest.fixture(scope="module")
def local():
    with Classifier("flowers") as classifier:
        yield classifier


@pytest.fixture(scope="module", params=["Classifier", "Client"])
def either(request, local):
    if request.param == "Classifier":
        yield local
    else:
        with Client(request.getfixturevalue("server").url) as client:
            yield client


def vector(classifier, image):
    return pytest.approx(classifier.embed(image).embedding, abs=1e-5)


def just_written():
    IMAGE.save(file := BytesIO(), "PNG")
    return file


@pytest.mark.parametrize(
    "make",
    [
        lambda: PIXELS,
        lambda: PIXELS[..., ::-1].copy()[..., ::-1],
        lambda: np.pad(PIXELS, [(2, 3), (4, 5), (0, 0)])[2:-3, 4:-5],
        lambda: np.pad(PIXELS[..., ::-1], [(0, 0), (4, 0), (0, 0)])[:, 4:, ::-1],
        lambda: PIXELS[::-1].copy()[::-1],
        lambda: PIXELS.transpose(2, 0, 1),
        lambda: np.array(IMAGE.convert("RGBA")),
        lambda: TENSOR,
        lambda: torch.from_numpy(PIXELS),
        lambda: bytearray(encoded(IMAGE)),
        just_written,
    ],
)
def test_each_kind_of_image_gives_what_its_file_does(either, local, make):
    assert either.embed(make()).embedding == vector(local, encoded(IMAGE))


def test_grey_arrays(either, local):
    grey = np.array(IMAGE.convert("L"))
    expected = vector(local, encoded(IMAGE.convert("L")))
    assert [each.embedding for each in either.embed([grey, grey[None], grey[..., None]])] == [expected] * 3


def test_a_pillow_image_is_turned_upright_and_put_on_white(either, local):
    (exif := Image.Exif())[0x0112] = 6
    (image := IMAGE.convert("RGBA")).putalpha(scene(1, IMAGE.size).convert("L"))
    file = encoded(image, exif=exif)
    ours, expected = either.explain(Image.open(BytesIO(file))), local.explain(file)
    assert ours.box == pytest.approx(expected.box, abs=0.02)
    assert ours.probability == pytest.approx(expected.probability, abs=1e-4)


def test_a_batch_is_a_list_of_images(either, local):
    expected = [vector(local, each) for each in (PIXELS, 255 - PIXELS)]
    for batch in (torch.stack([TENSOR, 255 - TENSOR]), np.stack([PIXELS, 255 - PIXELS])):
        assert [each.embedding for each in either.embed(batch)] == expected


@pytest.mark.parametrize("frame", [PIXELS[..., 0], PIXELS[:256, :256]], ids=["grey", "already the model's size"])
def test_a_camera_may_reuse_its_buffer(either, local, frame):
    def frames(buffer):
        for source in (frame, 255 - frame):
            buffer[:] = source
            yield buffer

    results = either.embed(frames(np.empty_like(frame)))
    assert results[0].embedding == vector(local, frame) != results[1].embedding


def test_paths_and_open_files_keep_their_names(either, tmp_path):
    (path := tmp_path / 'é "x".jpg').write_bytes(photo())
    with path.open("rb") as file:
        results = either.predict([path, file, *np.array([str(path)])], crops=1)
        assert [each.filename for each in [*results, *either.predict(np.array([str(path)]))]] == [str(path)] * 4
    with pytest.raises(UnreadableImage, match="closed file"):
        either.predict(file)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (PIXELS / 255, "float64.*uint8"),
        (TENSOR.bfloat16().requires_grad_(), "bfloat16.*uint8"),
        (TENSOR[None] / 255, "float32.*uint8"),
        (np.zeros((3, 50, 3), np.uint8), "first or last"),
        (np.zeros((50, 50, 5), np.uint8), r"\(50, 50, 5\)"),
        (np.zeros(50, np.uint8), r"\(50,\)"),
        (np.zeros((0, 50, 3), np.uint8), "no pixels"),
        (StringIO("text"), '"rb"'),
        ("missing.jpg", "No such file"),
        (b"%PDF-1.7", "PDF"),
    ],
    ids=range(10),
)
def test_a_bad_image_raises_with_its_cause(either, image, cause):
    with pytest.raises(UnreadableImage, match=cause):
        either.predict(image)


def test_among_several_a_bad_image_is_a_failure(either):
    results = either.predict([b"", photo(), "missing.jpg", PIXELS / 255], crops=1)
    assert [isinstance(each, Failure) for each in results] == [True, False, True, True]
    assert [each.error.code for each in either.predict([b"", b"%PDF-"])] == ["unreadable_image"] * 2
    assert either.predict([]) == []


def test_a_mistake_in_the_call_raises(either):
    with pytest.raises(TypeError, match="not NoneType"):
        either.predict([None])
    with pytest.raises(InvalidRequest, match="top_k"):
        either.embed(photo(), top_k=1)
    with pytest.raises(InvalidRequest, match="nearest"):
        either.explain([photo()], label="rose")


def test_similar_images_have_similar_embeddings(either):
    first, smaller, other = (each.embedding for each in either.embed([scene(), scene(size=(200, 200)), scene(1)]))
    assert np.dot(first, first) == pytest.approx(1)
    assert np.dot(first, smaller) > np.dot(first, other)


def test_results_display_briefly_and_text_stays_text(small_model):
    with Classifier(small_model) as classifier:
        assert classifier.version in repr(classifier)
        results = [method(photo()) for method in (classifier.predict, classifier.uncertainty, classifier.explain)]
        results += classifier.embed([photo(), b""])
    results[0].predictions[0].label = "<script>"
    for result in results:
        result.filename = "<script>\n"
        assert repr(result).isprintable()
        assert len(repr(result)) < 300
        assert "<script>" not in result._repr_html_()
        assert "&lt;script&gt;" in result._repr_html_()
    assert f"{results[0].probability:.1%}" in repr(results[0])


def test_the_package_loads_only_what_is_used():
    script = """if True:
        import sys, alexserve
        def loaded(): print(*sorted({"numpy", "onnxruntime", "fastapi", "torch"} & sys.modules.keys()))
        loaded(); alexserve.Client("http://127.0.0.1"), alexserve.Result; loaded()
        from alexserve import *; loaded()"""
    assert run("-Pc", script, command=[sys.executable]).stdout.splitlines() == ["", "numpy", "numpy onnxruntime"]
    assert set(alexserve.__all__) <= set(dir(alexserve))


def test_the_manuals_examples_run(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(photo())
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    for example in examples:
        if "alexserve.train" not in example:
            exec(example.replace("http://127.0.0.1:8000", server.url), {})
    assert "No such file" in capsys.readouterr().out
